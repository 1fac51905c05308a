//! The bookkeeping of the paged KV cache, with prefix caching: which page holds which tokens, and
//! how many sequences use it. It touches no tensor.
//!
//! The pages in use form a tree, in which a page's parent holds the tokens just before the page's
//! own. A shared prefix is found by comparing token ids, so no hash can collide. Only a full page
//! is shared, and a shared page is never written again. Part of a page is reused by copying the
//! page.

use std::collections::{BTreeSet, HashMap};

/// The pool never hands out this page. The padding tokens of a batch are written to it.
pub(super) const PADDING_PAGE: u32 = 0;

pub(super) struct PagePool {
    page_tokens: usize,
    /// By page number.
    pages: Vec<Page>,
    /// The lowest number is taken first, so that a CPU touches no more memory than the peak needs.
    free: BTreeSet<u32>,
    /// The pages that hold any token, by their parent. A sequence's first page has no parent.
    children: HashMap<Option<u32>, Vec<u32>>,
}

#[derive(Clone, Default)]
struct Page {
    /// The tokens whose keys and values the page holds.
    ids: Vec<u32>,
    parent: Option<u32>,
    /// The number of page tables that list the page.
    references: usize,
}

/// One sequence's pages, in order.
#[derive(Default)]
pub(super) struct PageTable {
    /// Any pages beyond those that hold `tokens` are reserved for tokens to come.
    pub(super) pages: Vec<u32>,
    /// How many of the sequence's tokens are in the cache.
    pub(super) tokens: usize,
}

/// A copy of one page's keys and values that the runner must make.
#[derive(Clone, Copy)]
pub(super) struct PageCopy {
    pub(super) from: u32,
    pub(super) to: u32,
}

/// A page that begins with tokens that a sequence needs.
struct PageMatch {
    page: u32,
    /// How many of the page's first tokens match.
    tokens: usize,
}

impl PagePool {
    /// A pool that hands out `pages` pages, numbered from 1.
    pub(super) fn new(pages: usize, page_tokens: usize) -> Self {
        Self {
            page_tokens,
            pages: vec![Page::default(); pages + 1],
            free: (PADDING_PAGE + 1..).take(pages).collect(),
            children: HashMap::new(),
        }
    }

    /// The number of pages, without the padding page.
    pub(super) fn capacity(&self) -> usize {
        self.pages.len() - 1
    }

    pub(super) fn free_pages(&self) -> usize {
        self.free.len()
    }

    /// How many more pages `table` needs to hold `tokens` tokens.
    pub(super) fn missing_pages(&self, table: &PageTable, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens).saturating_sub(table.pages.len())
    }

    /// Reserves the pages that `table` needs to hold `tokens` tokens, or as many as are free.
    /// Returns how many tokens the table then has room for.
    pub(super) fn reserve(&mut self, table: &mut PageTable, tokens: usize) -> usize {
        for _ in 0..self.missing_pages(table, tokens) {
            let Some(page) = self.free.pop_first() else { break };
            self.pages[page as usize].references = 1;
            table.pages.push(page);
        }
        table.pages.len() * self.page_tokens
    }

    /// `table` holds a prefix of `ids`. This extends the table by the full pages of `ids` that
    /// other sequences have already computed.
    pub(super) fn share_full_pages(&mut self, table: &mut PageTable, ids: &[u32]) {
        while let Some(found) = self.best_match(table, ids)
            && found.tokens == self.page_tokens
        {
            let index = table.tokens / self.page_tokens;
            self.share(table, index, found.page);
            table.tokens = (index + 1) * self.page_tokens;
        }
    }

    /// Extends `table` into its first unfilled page, which must be reserved, if another page holds
    /// more of the tokens that belong there. Returns the copy that makes this true of the tensors.
    pub(super) fn copy_partial_page(
        &mut self,
        table: &mut PageTable,
        ids: &[u32],
    ) -> Option<PageCopy> {
        let found = self.best_match(table, ids)?;
        let index = table.tokens / self.page_tokens;
        let copy = PageCopy { from: found.page, to: table.pages[index] };
        let end = index * self.page_tokens + found.tokens;
        if end <= table.tokens {
            return None;
        }

        self.commit(table, &ids[..end]);
        Some(copy)
    }

    /// Records that the table's pages hold `ids`. A page that becomes full and equal to another
    /// page is freed, and the table shares the other page.
    pub(super) fn commit(&mut self, table: &mut PageTable, ids: &[u32]) {
        let first_unfilled = table.tokens / self.page_tokens;
        for (index, page_ids) in ids.chunks(self.page_tokens).enumerate().skip(first_unfilled) {
            let own = table.pages[index];
            let parent = table.page_before(index);
            let siblings = self.children.entry(parent).or_default();

            let page = &mut self.pages[own as usize];
            if page.ids.is_empty() {
                page.parent = parent;
                siblings.push(own);
            }
            page.ids.extend(&page_ids[page.ids.len()..]);

            let is_duplicate =
                |&other: &u32| other != own && self.pages[other as usize].ids == page_ids;
            if page_ids.len() == self.page_tokens
                && let Some(duplicate) = siblings.iter().copied().find(is_duplicate)
            {
                self.share(table, index, duplicate);
            }
        }
        table.tokens = ids.len();
    }

    /// Cuts `table` to at most `tokens` tokens, and gives up its reserved pages.
    pub(super) fn truncate(&mut self, table: &mut PageTable, tokens: usize) {
        table.tokens = table.tokens.min(tokens);

        let tokens_in_last_page = table.tokens % self.page_tokens;
        if tokens_in_last_page > 0 {
            let last = table.pages[table.tokens / self.page_tokens];
            let last = &mut self.pages[last as usize];
            if last.references == 1 {
                last.ids.truncate(tokens_in_last_page);
            } else {
                // A shared page must not change, so the table gives up the whole page.
                table.tokens -= tokens_in_last_page;
            }
        }

        while table.pages.len() > table.tokens.div_ceil(self.page_tokens) {
            self.pop(table);
        }
    }

    /// Removes the table's last page.
    pub(super) fn pop(&mut self, table: &mut PageTable) {
        if let Some(page) = table.pages.pop() {
            self.release(page);
        }
        table.tokens = table.tokens.min(table.pages.len() * self.page_tokens);
    }

    /// The page that holds the most of the tokens that belong in the table's first unfilled page.
    fn best_match(&self, table: &PageTable, ids: &[u32]) -> Option<PageMatch> {
        let index = table.tokens / self.page_tokens;
        let wanted = &ids[index * self.page_tokens..];
        let candidates = self.children.get(&table.page_before(index))?;

        let matches = candidates.iter().map(|&page| {
            let tokens = common_prefix_length(&self.pages[page as usize].ids, wanted);
            PageMatch { page, tokens }
        });
        matches.max_by_key(|found| found.tokens).filter(|found| found.tokens > 0)
    }

    /// Puts the full `page` at `index` of the table, and releases any page that was there.
    fn share(&mut self, table: &mut PageTable, index: usize, page: u32) {
        self.pages[page as usize].references += 1;
        match table.pages.get_mut(index) {
            Some(entry) => self.release(std::mem::replace(entry, page)),
            None => table.pages.push(page),
        }
    }

    /// Drops one reference to `page`, and frees the page if that was the last.
    fn release(&mut self, page: u32) {
        let entry = &mut self.pages[page as usize];
        entry.references -= 1;
        if entry.references == 0 {
            let parent = std::mem::take(entry).parent;
            self.children.entry(parent).or_default().retain(|sibling| *sibling != page);
            self.free.insert(page);
        }
    }

    #[cfg(test)]
    pub(super) fn references(&self) -> Vec<usize> {
        self.pages.iter().map(|page| page.references).collect()
    }
}

impl PageTable {
    /// The parent of the page at `index`.
    fn page_before(&self, index: usize) -> Option<u32> {
        index.checked_sub(1).map(|before| self.pages[before])
    }
}

pub(super) fn common_prefix_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
