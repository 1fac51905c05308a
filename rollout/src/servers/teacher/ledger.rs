//! The ledger: a JSON Lines file of every teacher's reply that has been paid for.
//!
//! The ledger gives the usage that budgets are checked against. It also lets an interrupted episode
//! be replayed, free of charge, up to where the episode stopped.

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

/// Counts of a teacher's replies and tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub replies: u64,
    /// The replies whose broken header or tool arguments were repaired.
    pub mended: u64,
    /// The replies that could not be parsed, and were requested again.
    pub unreadable: u64,
    /// The tokens that the teacher read, in the teacher's own vocabulary.
    pub input_tokens: u64,
    /// The tokens that the teacher wrote, including its reasoning.
    pub output_tokens: u64,
}

impl Usage {
    /// The cost at the config's prices, without any discount for cached input.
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

/// A reply in the API's own format, which later requests send back.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct NativeReply {
    /// A chat message, a list of Responses items, or Harmony text. Null if there is no reply.
    pub(super) reply: Value,
    /// Whether the reply ran out of tokens.
    pub(super) was_cut: bool,
}

impl NativeReply {
    /// A reply that was cut off, and of which nothing is kept.
    pub(super) fn cut_off() -> Self {
        Self { reply: Value::Null, was_cut: true }
    }

    /// Discards a reply that is larger than any episode may be. Such a reply counts as cut off.
    pub(super) fn within_size_limit(self) -> Self {
        if self.reply.to_string().len() > MAX_TEXT_BYTES { Self::cut_off() } else { self }
    }
}

/// One line of the file.
#[derive(Serialize, Deserialize)]
struct Line {
    format_version: u64,
    model: String,
    /// The episode's seed, or 0 for a request outside any episode.
    episode: u64,
    /// The fingerprint of the request's path and body.
    request: String,
    usage: Usage,
    /// `None` if the reply cannot be used again.
    native: Option<NativeReply>,
}

/// The lines of one model in the file.
pub(super) struct Ledger {
    pub(super) log: JsonLog,
    pub(super) total: Usage,
    model: String,
    /// The replies of unfinished episodes, by the episode's seed and the request's fingerprint.
    replies: HashMap<u64, HashMap<String, NativeReply>>,
    usage_by_episode: HashMap<u64, Usage>,
}

impl Ledger {
    /// Counts all usage of `model`, but keeps in memory only the replies of episodes whose seed
    /// `is_open` accepts.
    pub(super) fn open(path: &Path, model: &str, is_open: &dyn Fn(u64) -> bool) -> Result<Self> {
        let mut ledger = Self {
            log: JsonLog::open(path)?,
            total: Usage::default(),
            model: model.to_owned(),
            replies: HashMap::new(),
            usage_by_episode: HashMap::new(),
        };

        for record in read_records(path)? {
            let line = record.parse_strict().and_then(parse_line).map_err(|cause| {
                bad_input(format!("{}: {cause}", record.place), "remove that line")
            })?;
            if line.model == model {
                let native = line.native.filter(|_| is_open(line.episode));
                ledger
                    .remember(Line { native: native.map(NativeReply::within_size_limit), ..line });
            }
        }
        Ok(ledger)
    }

    pub(super) fn find(&self, episode: u64, fingerprint: &str) -> Option<NativeReply> {
        self.replies.get(&episode)?.get(fingerprint).cloned()
    }

    /// Appends a reply to the file, and counts its usage.
    pub(super) fn add(
        &mut self,
        episode: u64,
        fingerprint: &str,
        usage: Usage,
        native: Option<NativeReply>,
    ) -> Result<()> {
        let line = Line {
            format_version: FORMAT_VERSION,
            model: self.model.clone(),
            episode,
            request: fingerprint.to_owned(),
            usage,
            native,
        };
        self.log.append_with_checksum(&line)?;
        self.remember(line);
        Ok(())
    }

    pub(super) fn episode_usage(&self, episode: u64) -> Usage {
        self.usage_by_episode.get(&episode).copied().unwrap_or_default()
    }

    /// Frees an episode's replies, but keeps its usage.
    pub(super) fn forget(&mut self, episode: u64) {
        self.replies.remove(&episode);
    }

    fn remember(&mut self, line: Line) {
        self.total += line.usage;
        *self.usage_by_episode.entry(line.episode).or_default() += line.usage;
        if let Some(native) = line.native {
            self.replies.entry(line.episode).or_default().insert(line.request, native);
        }
    }
}

fn parse_line(json: Value) -> Result<Line, String> {
    let line = Line::deserialize(json).map_err(|error| error.to_string())?;
    if line.format_version > FORMAT_VERSION {
        return Err("it was written by a newer arc-train".to_owned());
    }
    Ok(line)
}
