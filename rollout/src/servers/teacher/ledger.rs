//! Every reply that has been paid for. An episode that was broken off is played again from these,
//! free of charge, up to where it stopped.

use std::collections::HashMap;
use std::ops::AddAssign;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{JsonLog, bad_input, read_records};
use arc_data::traces::MAX_TEXT_BYTES;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::settings::TeacherSettings;

const FORMAT_VERSION: u64 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub replies: u64,
    /// Those whose broken header or arguments were repaired.
    pub mended: u64,
    /// Those that could not be read, and were asked for again.
    pub unreadable: u64,
    /// The tokens that it read, in its own vocabulary.
    pub input_tokens: u64,
    pub output_tokens: u64,
}

impl Usage {
    /// At the config's prices, without any discount for cached input.
    pub fn cost(&self, settings: &TeacherSettings) -> f64 {
        (self.input_tokens as f64 * settings.input_price
            + self.output_tokens as f64 * settings.output_price)
            / 1e6
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.replies += other.replies;
        self.mended += other.mended;
        self.unreadable += other.unreadable;
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
    }
}

/// A reply as the API returned it, as far as later requests need it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Native {
    /// A chat message, a list of Responses items, or Harmony text.
    pub(super) reply: Value,
    pub(super) was_cut: bool,
}

impl Native {
    /// A reply that is larger than any episode counts as cut off, and its text is not kept.
    pub(super) fn within_limit(self) -> Self {
        match self.reply.to_string().len() > MAX_TEXT_BYTES {
            true => Self { reply: Value::Null, was_cut: true },
            false => self,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Line {
    format_version: u64,
    model: String,
    episode: u64,
    /// The fingerprint of that and of what was sent.
    request: String,
    usage: Usage,
    /// `None` if it is of no use to keep.
    native: Option<Native>,
}

pub(super) struct Ledger {
    pub(super) log: JsonLog,
    model: String,
    /// By episode, and then by request. Finished episodes are forgotten.
    replies: HashMap<u64, HashMap<String, Native>>,
    by_episode: HashMap<u64, Usage>,
    pub(super) total: Usage,
}

impl Ledger {
    /// Keeps in memory only the replies of episodes that `is_open`.
    pub(super) fn open(path: &Path, model: &str, is_open: &dyn Fn(u64) -> bool) -> Result<Self> {
        let (replies, by_episode, total) = Default::default();
        let mut ledger =
            Self { log: JsonLog::open(path)?, model: model.to_owned(), replies, by_episode, total };
        for record in read_records(path)? {
            let line = record
                .parse_strict()
                .and_then(|line| Line::deserialize(line).map_err(|e| e.to_string()));
            let line = line.and_then(|line| match line.format_version {
                ..=FORMAT_VERSION => Ok(line),
                _ => Err("it was written by a newer arc-train".to_owned()),
            });
            let line = line.map_err(|cause| {
                bad_input(format!("{}: {cause}", record.place), "remove that line")
            })?;
            if line.model == model {
                let native =
                    line.native.filter(|_| is_open(line.episode)).map(Native::within_limit);
                ledger.count(Line { native, ..line });
            }
        }
        Ok(ledger)
    }

    pub(super) fn find(&self, episode: u64, request: &str) -> Option<Native> {
        self.replies.get(&episode)?.get(request).cloned()
    }

    pub(super) fn add(
        &mut self,
        episode: u64,
        request: &str,
        usage: Usage,
        native: Option<Native>,
    ) -> Result<()> {
        let (model, request) = (self.model.clone(), request.to_owned());
        let line = Line { format_version: FORMAT_VERSION, model, episode, request, usage, native };
        self.log.append_with_checksum(&line)?;
        self.count(line);
        Ok(())
    }

    pub(super) fn of_episode(&self, episode: u64) -> Usage {
        self.by_episode.get(&episode).copied().unwrap_or_default()
    }

    pub(super) fn forget(&mut self, episode: u64) {
        self.replies.remove(&episode);
    }

    fn count(&mut self, Line { episode, request, usage, native, .. }: Line) {
        self.total += usage;
        *self.by_episode.entry(episode).or_default() += usage;
        if let Some(native) = native {
            self.replies.entry(episode).or_default().insert(request, native);
        }
    }
}
