//! Decides which traces are kept. `traces import`, `mask`, `plan` and `sft` all read traces through a
//! [`Curator`], so they agree on every record.
//!
//! Each trace is first examined alone, in parallel. The filters that compare traces with each other
//! then run in the order of the files, so the result does not depend on the threads.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use arc_data::files::{Fingerprint, Place, bad_input};
use arc_data::traces::{
    Conversation, EARLIER_SEGMENTS, Entry, MAX_TEXT_BYTES, ReadOptions, Rejection, read_traces,
    to_record,
};
use arc_masking::{ChatFormat, Tokens};
use arc_settings::TooLong;
use rayon::prelude::*;

use super::audit::Audit;
use super::length::{cut_to_byte_limit, keep_turns, segment_fits, turn_ends};
use super::verifier::Verifier;

/// Which traces to drop. The default keeps every trace that can be read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Filters {
    /// The most tokens in a trace, up to its last trained token. It applies only with a chat format.
    pub max_tokens: Option<usize>,
    /// Whether a longer trace is dropped or cut.
    pub too_long: TooLong,
    /// Keep only the first of several traces with the same messages and tools.
    pub dedupe: bool,
    /// Keep at most this many traces of one task, namely the first.
    pub max_per_task: Option<usize>,
    /// Fail on a broken record, and do not skip it.
    pub strict: bool,
}

#[derive(Default)]
pub struct Curator<'a> {
    pub reading: ReadOptions,
    pub filters: Filters,
    /// The student's chat format. Without a format, traces are not tokenised.
    pub format: Option<&'a ChatFormat>,
    /// If set, only traces that solve their puzzle are kept.
    pub verifier: Option<Verifier<'a>>,
    /// If set, only traces that pass it are kept.
    pub screen: Option<Screen<'a>>,
}

/// A caller's own test of each trace.
pub type Screen<'a> = &'a (dyn Fn(&Conversation) -> Result<(), Rejection> + Sync);

/// A trace that is kept.
pub struct Curated {
    /// The trace, cut if it was too long.
    pub conversation: Conversation,
    /// The trace rendered in the chat format. Empty without a chat format.
    pub tokens: Tokens,
}

/// What can be found out about one record without knowing the others.
struct Examined {
    verdict: Result<Candidate, Rejection>,
    /// The trace's tokens before the limit on tokens was applied, if it got as far as being tokenised.
    length: Option<usize>,
}

/// A trace that is kept, unless it is a duplicate or its task has enough traces.
struct Candidate {
    trace: Curated,
    was_cut: bool,
    /// Summed over all the trace's segments.
    trained_tokens: usize,
    /// A hash of the trace's messages and tools, to find duplicates.
    digest: u64,
}

/// What the filters remember of the traces so far.
#[derive(Default)]
struct EarlierTraces {
    digests: HashSet<u64>,
    count_by_task: HashMap<String, usize>,
}

impl Examined {
    /// A record that was rejected before it was tokenised.
    fn rejected(rejection: Rejection) -> Self {
        Self { verdict: Err(rejection), length: None }
    }
}

impl Curator<'_> {
    /// Hands every record to `take`, whether it is kept or not, and returns the audit of them all.
    pub fn run(
        &self,
        paths: &[PathBuf],
        mut take: impl FnMut(&Place, Result<Curated, Rejection>) -> Result<()>,
    ) -> Result<Audit> {
        let mut audit = Audit::default();
        let mut earlier = EarlierTraces::default();
        read_traces(paths, &self.reading, |entries| {
            for trace in entries.iter().flat_map(|entry| &entry.trace) {
                audit.count_read(trace);
            }

            let examine = |Entry { place, trace }| {
                let examined = self.examine(&place.path, trace.map(|trace| trace.conversation))?;
                Ok((place, examined))
            };
            let batch = entries.into_par_iter().map(examine).collect::<Result<Vec<_>>>()?;

            for (place, Examined { verdict, length }) in batch {
                if let Some(length) = length {
                    audit.tokens.add(length);
                }
                let verdict =
                    verdict.and_then(|candidate| self.admit(candidate, &mut earlier, &mut audit));
                if let Err(rejection) = &verdict {
                    if self.filters.strict && rejection.reason == Rejection::BROKEN {
                        let hint = "mend the record, or read without `strict` to pass over it";
                        return Err(bad_input(format!("{place}: {}", rejection.detail), hint));
                    }
                    audit.count_dropped(rejection);
                }
                take(&place, verdict)?;
            }
            Ok(())
        })?;
        Ok(audit)
    }

    /// Applies the filters that depend on earlier traces, and counts the trace if it is kept.
    fn admit(
        &self,
        candidate: Candidate,
        earlier: &mut EarlierTraces,
        audit: &mut Audit,
    ) -> Result<Curated, Rejection> {
        let Candidate { trace, was_cut, trained_tokens, digest } = candidate;
        let is_duplicate = !earlier.digests.insert(digest);
        if is_duplicate && self.filters.dedupe {
            return Err(Rejection::new("duplicate", "an earlier trace is the same"));
        }

        if let Some(limit) = self.filters.max_per_task
            && let Some(task_id) = trace.conversation.task_id()
        {
            let count = earlier.count_by_task.entry(task_id).or_default();
            *count += 1;
            if *count > limit {
                return Err(Rejection::new(
                    "too many of its task",
                    format!("the limit is {limit}"),
                ));
            }
        }

        audit.count_kept(&trace.conversation, trained_tokens, was_cut, is_duplicate);
        Ok(trace)
    }

    /// Applies the screen, the verifier and the limits on length to one record of `file`.
    fn examine(&self, file: &Path, read: Result<Conversation, Rejection>) -> Result<Examined> {
        let mut conversation = match read {
            Ok(conversation) => conversation,
            Err(rejection) => return Ok(Examined::rejected(rejection)),
        };
        if let Some(screen) = self.screen
            && let Err(rejection) = screen(&conversation)
        {
            return Ok(Examined::rejected(rejection));
        }
        if let Some(verifier) = &self.verifier
            && let Err(rejection) = verifier.verify(file, &mut conversation)?
        {
            return Ok(Examined::rejected(rejection));
        }
        match self.render_earlier_segments(&conversation)? {
            Ok(earlier_segments) => self.fit_to_limits(conversation, &earlier_segments),
            Err(rejection) => Ok(Examined::rejected(rejection)),
        }
    }

    /// Tokenises a trace's last segment, and drops or cuts it if it has too many bytes or tokens.
    fn fit_to_limits(
        &self,
        mut conversation: Conversation,
        earlier_segments: &[Tokens],
    ) -> Result<Examined> {
        let may_cut = self.filters.too_long != TooLong::Drop;

        let had_too_many_bytes = self.format.is_some() && cut_to_byte_limit(&mut conversation);
        if had_too_many_bytes {
            let (_, completion) = conversation.prompt_and_completion();
            if !may_cut || completion.is_empty() {
                let detail = format!("more than {} MiB of text", MAX_TEXT_BYTES >> 20);
                return Ok(Examined::rejected(Rejection::new("too long", detail)));
            }
        }

        let mut tokens = self.render(&conversation)?;
        let turn_ends = turn_ends(&tokens);
        let length = turn_ends.last().copied();
        let limit = self.filters.max_tokens.unwrap_or(usize::MAX);
        let fitting_turns = turn_ends.partition_point(|&end| end <= limit);
        let had_too_many_tokens = fitting_turns < turn_ends.len();
        if had_too_many_tokens {
            if !may_cut || fitting_turns == 0 {
                let detail = format!("{} tokens, and the limit is {limit}", length.unwrap_or(0));
                return Ok(Examined { verdict: Err(Rejection::new("too long", detail)), length });
            }
            // The assistant's turns in the prompt are not trained, so `turn_ends` lacks them.
            let kept_turns = conversation.given_turns() + fitting_turns;
            keep_turns(&mut conversation, kept_turns);
            tokens = self.render(&conversation)?;
        }

        let is_trained = earlier_segments.iter().chain([&tokens]).flat_map(Tokens::trained);
        let candidate = Candidate {
            was_cut: had_too_many_bytes || had_too_many_tokens,
            trained_tokens: is_trained.filter(|is_trained| *is_trained).count(),
            digest: digest_of(&conversation),
            trace: Curated { conversation, tokens },
        };
        Ok(Examined { verdict: Ok(candidate), length })
    }

    /// The result is empty without a chat format.
    fn render(&self, conversation: &Conversation) -> Result<Tokens> {
        match self.format {
            Some(format) => format.render(conversation),
            None => Ok(Tokens::default()),
        }
    }

    /// Tokenises the segments before a trace's last. Such a segment cannot be cut, because the next
    /// segment continues from its end. If it is too long, the whole trace is rejected.
    fn render_earlier_segments(
        &self,
        trace: &Conversation,
    ) -> Result<Result<Vec<Tokens>, Rejection>> {
        let mut segments = match trace.earlier_segments() {
            Ok(segments) => segments,
            Err(rejection) => return Ok(Err(rejection)),
        };
        let Some(format) = self.format else { return Ok(Ok(Vec::new())) };

        let too_long = || Rejection::new("too long", "an earlier segment does not fit");
        for segment in &mut segments {
            if cut_to_byte_limit(segment) {
                return Ok(Err(too_long()));
            }
        }

        let rendered =
            segments.iter().map(|segment| format.render(segment)).collect::<Result<Vec<_>>>()?;
        if let Some(max_tokens) = self.filters.max_tokens
            && !rendered.iter().all(|tokens| segment_fits(tokens, max_tokens))
        {
            return Ok(Err(too_long()));
        }
        Ok(Ok(rendered))
    }
}

/// The tokens of each segment before a trace's last. An episode that outgrows its context is stored as
/// several segments, and each of them is a training sample.
pub fn earlier_tokens(trace: &Conversation, format: &ChatFormat) -> Result<Vec<Tokens>> {
    let segments = trace.earlier_segments().map_err(|rejection| anyhow!(rejection.detail))?;
    segments.iter().map(|segment| format.render(segment)).collect()
}

fn digest_of(conversation: &Conversation) -> u64 {
    let record = to_record(conversation);
    let mut digest = Fingerprint::default();
    for key in ["messages", "tools", EARLIER_SEGMENTS] {
        digest.add(record[key].to_string());
    }
    digest.number()
}
