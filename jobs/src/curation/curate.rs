//! Decides which traces are kept. `traces import`, `mask`, `plan` and `sft` all read through
//! here, so they agree on every record.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use arc_data::files::{Fingerprint, Place, bad_input};
use arc_data::puzzles::Task;
use arc_data::traces::{
    Conversation, EARLIER_SEGMENTS, Entry, MAX_TEXT_BYTES, Message, ReadOptions, Rejection,
    python_json, read_traces, to_record,
};
use arc_envs::puzzles::submitted;
use arc_masking::{ChatFormat, Role, Tokens};
use arc_rewards::Attempt;
use arc_sandbox::Sandbox;
use arc_settings::TooLong;
use rayon::prelude::*;

use crate::curation::audit::Audit;

/// About what the chat format puts around a message.
const MESSAGE_BYTES: usize = 32;

/// Which traces to drop. The default keeps all that can be read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Filters {
    /// The longest trace, up to its last trained token. It needs a chat format to count in.
    pub max_tokens: Option<usize>,
    pub too_long: TooLong,
    /// Keep only the first of traces with the same messages and tools.
    pub dedupe: bool,
    /// Keep only the first so many traces of a task.
    pub max_per_task: Option<usize>,
    pub strict: bool,
}

pub struct Verifier<'a> {
    /// By id.
    pub tasks: HashMap<String, Task>,
    pub sandbox: &'a Sandbox,
}

#[derive(Default)]
pub struct Curator<'a> {
    pub reading: ReadOptions,
    pub filters: Filters,
    /// The student's. Without it, traces get no tokens.
    pub format: Option<&'a ChatFormat>,
    /// With it, only solved traces are kept.
    pub verifier: Option<Verifier<'a>>,
    /// With it, only the traces that it passes are kept.
    pub screen: Option<Screen<'a>>,
}

/// A caller's own test of each trace.
pub type Screen<'a> = &'a (dyn Fn(&Conversation) -> Result<(), Rejection> + Sync);

pub struct Curated {
    /// The trace, cut if it had to be.
    pub conversation: Conversation,
    /// Its rendering. Empty without a chat format.
    pub tokens: Tokens,
}

/// What can be found out about one trace without knowing the others.
struct Examined {
    verdict: Result<Curated, Rejection>,
    /// In tokens, before any cut.
    length: Option<usize>,
    was_cut: bool,
    /// In all its segments.
    trained_tokens: usize,
    digest: u64,
}

impl Curator<'_> {
    /// Hands every record to `take`, kept or not, and returns the audit of them all.
    pub fn run(
        &self,
        paths: &[PathBuf],
        mut take: impl FnMut(&Place, Result<Curated, Rejection>) -> Result<()>,
    ) -> Result<Audit> {
        let mut audit = Audit::default();
        let (mut seen, mut per_task) = (HashSet::new(), HashMap::new());
        read_traces(paths, &self.reading, |entries| {
            entries.iter().flat_map(|entry| &entry.trace).for_each(|trace| audit.count_read(trace));
            let examine = |Entry { place, trace }| {
                let examined = self.examine(&place.path, trace.map(|trace| trace.conversation))?;
                Ok((place, examined))
            };
            for (place, examined) in
                entries.into_par_iter().map(examine).collect::<Result<Vec<_>>>()?
            {
                let verdict = examined.verdict.and_then(|kept| {
                    let is_repeat = !seen.insert(examined.digest);
                    if is_repeat && self.filters.dedupe {
                        return Err(Rejection::new("duplicate", "an earlier trace is the same"));
                    }
                    self.count_for_task(&kept.conversation, &mut per_task)?;
                    audit.count_kept(
                        &kept.conversation,
                        examined.trained_tokens,
                        examined.was_cut,
                        is_repeat,
                    );
                    Ok(kept)
                });
                audit.count_length(examined.length);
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

    fn examine(&self, file: &Path, read: Result<Conversation, Rejection>) -> Result<Examined> {
        let rejected = |why, length| {
            Ok(Examined { verdict: Err(why), length, was_cut: false, trained_tokens: 0, digest: 0 })
        };
        let screen = |read| self.screen.map_or(Ok(()), |screen| screen(&read)).map(|()| read);
        let mut conversation = match read.and_then(screen) {
            Ok(conversation) => conversation,
            Err(rejection) => return rejected(rejection, None),
        };
        if let Some(verifier) = &self.verifier
            && let Err(rejection) = verifier.verify(file, &mut conversation)?
        {
            return rejected(rejection, None);
        }
        let earlier = match self.render_earlier(&conversation)? {
            Ok(earlier) => earlier,
            Err(rejection) => return rejected(rejection, None),
        };
        let is_whole = self.format.is_none() || keep_within_bytes(&mut conversation);
        if !is_whole
            && (self.filters.too_long == TooLong::Drop
                || conversation.prompt_and_completion().1.is_empty())
        {
            let detail = format!("more than {} MiB of text", MAX_TEXT_BYTES >> 20);
            return rejected(Rejection::new("too long", detail), None);
        }
        let render =
            |conversation: &Conversation| self.format.map(|f| f.render(conversation)).transpose();
        let mut tokens = render(&conversation)?.unwrap_or_default();
        let stops = tokens.spans().filter(|(role, _)| *role == Role::Stop);
        let turn_ends: Vec<usize> = stops.map(|(_, span)| span.end).collect();
        let (length, limit) =
            (turn_ends.last().copied(), self.filters.max_tokens.unwrap_or(usize::MAX));
        let fitting = turn_ends.partition_point(|&end| end <= limit);
        let was_cut = fitting < turn_ends.len();
        if was_cut && (fitting == 0 || self.filters.too_long == TooLong::Drop) {
            let detail =
                format!("{} tokens, and the limit is {limit}", turn_ends[turn_ends.len() - 1]);
            return rejected(Rejection::new("too long", detail), length);
        }
        if was_cut {
            let turns = conversation.given_turns() + fitting;
            keep_turns(&mut conversation, turns);
            tokens = render(&conversation)?.unwrap_or_default();
        }
        let record = to_record(&conversation);
        let mut digest = Fingerprint::default();
        for key in ["messages", "tools", EARLIER_SEGMENTS] {
            digest.add(record[key].to_string());
        }
        let trained = earlier.iter().chain([&tokens]).flat_map(Tokens::trained);
        let (trained_tokens, digest) =
            (trained.filter(|trained| *trained).count(), digest.number());
        let was_cut = was_cut || !is_whole;
        Ok(Examined {
            verdict: Ok(Curated { conversation, tokens }),
            length,
            was_cut,
            trained_tokens,
            digest,
        })
    }

    /// A segment that another goes on from cannot be cut, so one that is too long loses the trace.
    fn render_earlier(&self, trace: &Conversation) -> Result<Result<Vec<Tokens>, Rejection>> {
        let (mut earlier, format) = match (trace.earlier_segments(), self.format) {
            (Ok(earlier), Some(format)) => (earlier, format),
            (read, _) => return Ok(read.map(|_| Vec::new())),
        };
        let too_long = || Ok(Err(Rejection::new("too long", "an earlier segment does not fit")));
        if !earlier.iter_mut().all(keep_within_bytes) {
            return too_long();
        }
        let all =
            earlier.iter().map(|segment| format.render(segment)).collect::<Result<Vec<_>>>()?;
        // The newline that some formats put after the last turn is not part of a sample.
        let fits = |tokens: &Tokens| {
            let newline = usize::from(tokens.roles().last() != Some(&Role::Stop));
            self.filters.max_tokens.is_none_or(|most| tokens.len() <= most + newline)
        };
        if all.iter().all(fits) { Ok(Ok(all)) } else { too_long() }
    }

    fn count_for_task(
        &self,
        conversation: &Conversation,
        counts: &mut HashMap<String, usize>,
    ) -> Result<(), Rejection> {
        let (Some(most), Some(task)) = (self.filters.max_per_task, conversation.task_id()) else {
            return Ok(());
        };
        let count = counts.entry(task).or_default();
        *count += 1;
        if *count > most {
            return Err(Rejection::new("too many of its task", format!("the limit is {most}")));
        }
        Ok(())
    }
}

impl Verifier<'_> {
    fn verify(
        &self,
        file: &Path,
        conversation: &mut Conversation,
    ) -> Result<Result<(), Rejection>> {
        // Published runs have a task's id only in the name of a file or folder.
        let mut names = file.ancestors().filter_map(|path| path.file_prefix()?.to_str());
        let id = conversation.task_id().or_else(|| {
            let id = names.find(|name| self.tasks.contains_key(*name))?;
            conversation.metadata.insert("task_id".to_owned(), id.into());
            Some(id.to_owned())
        });
        let Some(task) = id.as_ref().and_then(|id| self.tasks.get(id)) else {
            let detail =
                id.map_or("it has no `task_id`".to_owned(), |id| format!("no task is called {id}"));
            return Ok(Err(Rejection::new("unknown task", detail)));
        };
        let answer = conversation.answer().map_or("", |turn| &turn.content);
        let earlier = conversation.earlier_segments().unwrap_or_default();
        let whole = Conversation::joined(earlier.iter().chain([&*conversation]));
        let attempt = match submitted(&whole, &task.puzzle) {
            predictions if predictions.iter().any(Option::is_some) => {
                Attempt::of_grids(predictions)
            }
            _ => Attempt::of_answer(self.sandbox, answer, &task.puzzle)?,
        };
        if attempt.reward(&task.answers) < 1.0 {
            let last_line = attempt.error.as_deref().and_then(|error| error.lines().last());
            let detail = last_line.unwrap_or("its grids are wrong");
            return Ok(Err(Rejection::new("not solved", detail)));
        }
        conversation.metadata.insert("reward".to_owned(), 1.0.into());
        Ok(Ok(()))
    }
}

/// The segments before a trace's own, each of which is a sample too.
pub fn earlier_tokens(trace: &Conversation, format: &ChatFormat) -> Result<Vec<Tokens>> {
    let earlier = trace.earlier_segments().map_err(|rejection| anyhow!(rejection.detail))?;
    earlier.iter().map(|segment| format.render(segment)).collect()
}

/// Cuts it after the last turn within [`MAX_TEXT_BYTES`], if it has more. False in that case.
fn keep_within_bytes(conversation: &mut Conversation) -> bool {
    let (mut bytes, mut turns) = (python_json(&conversation.tools).len(), 0);
    for message in &conversation.messages {
        bytes += match message {
            Message::System(text) | Message::User(text) => text.len(),
            Message::Tool(result) => result.content.len(),
            Message::Assistant(turn) => turn.bytes(),
        } + MESSAGE_BYTES;
        if bytes > MAX_TEXT_BYTES {
            keep_turns(conversation, turns);
            return false;
        }
        turns += usize::from(matches!(message, Message::Assistant(_)));
    }
    true
}

fn keep_turns(conversation: &mut Conversation, turns: usize) {
    let mut left = turns;
    conversation.messages.retain(|message| {
        let is_kept = left > 0;
        left -= usize::from(is_kept && matches!(message, Message::Assistant(_)));
        is_kept
    });
}
