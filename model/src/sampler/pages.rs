//! Which page of the KV cache holds which tokens, and for how many sequences.
//!
//! The pages in use are a tree: a page's parent holds the tokens before it. So a prefix is found
//! by comparing ids, and no hash can collide. Only a full page is shared, and it is never written
//! again. Part of a page is shared by copying it.

use std::collections::{BTreeSet, HashMap};

/// The pool never hands out this page. The padding of a batch is written to it.
pub(super) const PADDING_PAGE: u32 = 0;

pub(super) struct PagePool {
    page_tokens: usize,
    pages: Vec<Page>,
    /// The lowest is taken first, so that a CPU touches no more memory than the peak needs.
    free: BTreeSet<u32>,
    /// The pages that hold any token, by their parent.
    children: HashMap<Option<u32>, Vec<u32>>,
}

#[derive(Clone, Default)]
struct Page {
    /// Those whose keys and values it holds.
    ids: Vec<u32>,
    parent: Option<u32>,
    references: usize,
}

/// One sequence's pages. Those past its `tokens` are reserved.
#[derive(Default)]
pub(super) struct PageTable {
    pub(super) pages: Vec<u32>,
    pub(super) tokens: usize,
}

impl PagePool {
    pub(super) fn new(pages: usize, page_tokens: usize) -> Self {
        let free = (PADDING_PAGE + 1..).take(pages).collect();
        Self {
            page_tokens,
            pages: vec![Page::default(); pages + 1],
            free,
            children: HashMap::new(),
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.pages.len() - 1
    }

    pub(super) fn free_pages(&self) -> usize {
        self.free.len()
    }

    /// How many more pages the table needs to hold so many tokens.
    pub(super) fn missing(&self, table: &PageTable, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens).saturating_sub(table.pages.len())
    }

    /// Reserves those, or as many as are free. Returns how many tokens the table has room for.
    pub(super) fn reserve(&mut self, table: &mut PageTable, tokens: usize) -> usize {
        for _ in 0..self.missing(table, tokens) {
            let Some(page) = self.free.pop_first() else { break };
            self.pages[page as usize].references = 1;
            table.pages.push(page);
        }
        table.pages.len() * self.page_tokens
    }

    /// Extends a table that holds a start of `ids` by the full pages that others hold of them.
    pub(super) fn share_pages(&mut self, table: &mut PageTable, ids: &[u32]) {
        while let Some((page, _)) =
            self.best_match(table, ids).filter(|&(_, common)| common == self.page_tokens)
        {
            let index = table.tokens / self.page_tokens;
            self.share(table, index, page);
            table.tokens = (index + 1) * self.page_tokens;
        }
    }

    /// Extends it further, into a page that it has reserved, if another holds part of what comes
    /// next. Returns the copy that the cache must then make: from which page, and to which.
    pub(super) fn share_part(&mut self, table: &mut PageTable, ids: &[u32]) -> Option<[u32; 2]> {
        let (source, common) = self.best_match(table, ids)?;
        let index = table.tokens / self.page_tokens;
        let (own, end) = (table.pages[index], index * self.page_tokens + common);
        (end > table.tokens).then(|| {
            self.commit(table, &ids[..end]);
            [source, own]
        })
    }

    /// Notes that the table's pages now hold `ids`. A page that becomes the same as another is
    /// given up for that one.
    pub(super) fn commit(&mut self, table: &mut PageTable, ids: &[u32]) {
        for (index, ids) in
            ids.chunks(self.page_tokens).enumerate().skip(table.tokens / self.page_tokens)
        {
            let (own, parent) = (table.pages[index], parent_of(table, index));
            let (page, siblings) =
                (&mut self.pages[own as usize], self.children.entry(parent).or_default());
            if page.ids.is_empty() {
                page.parent = parent;
                siblings.push(own);
            }
            page.ids.extend(&ids[page.ids.len()..]);
            let is_twin = |other: &&u32| **other != own && self.pages[**other as usize].ids == ids;
            if ids.len() == self.page_tokens
                && let Some(&twin) = siblings.iter().find(is_twin)
            {
                self.share(table, index, twin);
            }
        }
        table.tokens = ids.len();
    }

    /// Leaves the table at most so many tokens, and no reserved page.
    pub(super) fn truncate(&mut self, table: &mut PageTable, tokens: usize) {
        table.tokens = table.tokens.min(tokens);
        let (index, rest) = (table.tokens / self.page_tokens, table.tokens % self.page_tokens);
        if rest > 0 {
            match &mut self.pages[table.pages[index] as usize] {
                Page { references: 1, ids, .. } => ids.truncate(rest),
                _ => table.tokens -= rest,
            }
        }
        while table.pages.len() > table.tokens.div_ceil(self.page_tokens) {
            self.pop(table);
        }
    }

    /// Takes the table's last page from it.
    pub(super) fn pop(&mut self, table: &mut PageTable) {
        table.pages.pop().into_iter().for_each(|page| self.release(page));
        table.tokens = table.tokens.min(table.pages.len() * self.page_tokens);
    }

    /// The page with the most of what the table's first unfilled page is to hold, and how much.
    fn best_match(&self, table: &PageTable, ids: &[u32]) -> Option<(u32, usize)> {
        let index = table.tokens / self.page_tokens;
        let wanted = &ids[index * self.page_tokens..];
        let common = |&page: &u32| (page, common_prefix(&self.pages[page as usize].ids, wanted));
        let siblings = self.children.get(&parent_of(table, index))?;
        siblings
            .iter()
            .map(common)
            .max_by_key(|&(_, common)| common)
            .filter(|&(_, common)| common > 0)
    }

    /// Puts a full page at that place of the table, in place of any that it has there.
    fn share(&mut self, table: &mut PageTable, index: usize, page: u32) {
        self.pages[page as usize].references += 1;
        match table.pages.get_mut(index) {
            Some(own) => self.release(std::mem::replace(own, page)),
            None => table.pages.push(page),
        }
    }

    fn release(&mut self, page: u32) {
        self.pages[page as usize].references -= 1;
        if self.pages[page as usize].references == 0 {
            let Page { parent, .. } = std::mem::take(&mut self.pages[page as usize]);
            self.children.entry(parent).or_default().retain(|sibling| *sibling != page);
            self.free.insert(page);
        }
    }

    #[cfg(test)]
    pub(super) fn references(&self) -> Vec<usize> {
        self.pages.iter().map(|page| page.references).collect()
    }
}

fn parent_of(table: &PageTable, index: usize) -> Option<u32> {
    index.checked_sub(1).map(|before| table.pages[before])
}

pub(super) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
