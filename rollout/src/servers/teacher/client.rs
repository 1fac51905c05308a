//! Gets a teacher's turns: from the ledger if they are already paid for, and otherwise from the
//! API.
//! Every reply is counted against the teacher's budget.

use std::path::Path;

use anyhow::{Result, anyhow};
use arc_data::files::Fingerprint;
use arc_data::traces::{Turn, read_api_reply};
use parking_lot::Mutex;

use super::endpoint::{Endpoint, is_context_overflow};
use super::history::History;
use super::ledger::{Ledger, NativeReply, Usage};
use super::replies::BilledReply;
use super::requests::ApiRequest;
use super::settings::TeacherSettings;
use crate::retry::{RetryPolicy, Setback};
use crate::{CancellationToken, FatalError};

/// An unreadable reply is paid for, so it gets fewer retries than a failed request.
const UNREADABLE_RETRIES: RetryPolicy = RetryPolicy::immediate().max_retries(2);

/// One model at one endpoint.
pub struct Teacher<'a> {
    pub settings: &'a TeacherSettings,
    /// The name of the config section that holds `settings`.
    section: &'a str,
    endpoint: Endpoint<'a>,
    ledger: Mutex<Ledger>,
}

/// A turn that a teacher has written.
pub(super) struct TeacherTurn {
    pub(super) turn: Turn,
    pub(super) native: NativeReply,
    /// The usage of the request that gave the turn. It is zero for a turn from the ledger.
    pub(super) usage: Usage,
}

impl<'a> Teacher<'a> {
    /// Makes no request yet. `section` names the config section that holds `settings`.
    ///
    /// Replies are stored in the file `ledger`. `is_open` tells from an episode's seed whether the
    /// episode is unfinished, in which case its stored replies are used again.
    pub fn new(
        (section, settings): (&'a str, &'a TeacherSettings),
        ledger: &Path,
        is_open: &dyn Fn(u64) -> bool,
        cancellation: &CancellationToken,
        warn: &'a (dyn Fn(String) + Sync),
    ) -> Result<Self> {
        let endpoint = Endpoint::new(section, settings, cancellation, warn)?;
        let ledger = Ledger::open(ledger, &settings.model, is_open)?;
        if let Some(warning) = ledger.log.warning() {
            warn(warning);
        }
        Ok(Self { settings, section, endpoint, ledger: Mutex::new(ledger) })
    }

    /// The total usage of this model in the ledger, including that of earlier commands.
    pub fn usage(&self) -> Usage {
        self.ledger.lock().total
    }

    /// The usage of the episode that has this seed.
    pub fn usage_of(&self, seed: u64) -> Usage {
        self.ledger.lock().episode_usage(seed)
    }

    /// Frees the memory of an episode's replies, once the episode's result has been stored.
    pub fn forget(&self, seed: u64) {
        self.ledger.lock().forget(seed);
    }

    /// The config key of a budget that is spent, such as `teacher.max_cost`, if any is spent.
    pub fn spent(&self) -> Option<String> {
        let usage = self.usage();
        let cost = usage.cost(self.settings);
        let tokens = usage.input_tokens.saturating_add(usage.output_tokens);

        let key = if self.settings.max_cost.is_some_and(|budget| cost >= budget) {
            "max_cost"
        } else if self.settings.max_total_tokens.is_some_and(|budget| tokens >= budget) {
            "max_total_tokens"
        } else {
            return None;
        };
        Some(format!("{}.{key}", self.section))
    }

    /// The turn that follows `history`, in about `student_tokens` of the student's tokens at most.
    /// `episode` is the episode's seed. Without an episode, only the reply's usage is stored.
    pub(super) fn next_turn(
        &self,
        history: History,
        student_tokens: usize,
        episode: Option<u64>,
    ) -> Result<TeacherTurn> {
        // The teacher's vocabulary may need more tokens than the student's for the same text.
        let max_tokens = student_tokens + student_tokens / 4;
        let request = self.settings.request(history, Some(max_tokens));
        let fingerprint = Fingerprint::of([request.path, &request.body.to_string()]);

        let stored = episode.and_then(|episode| self.ledger.lock().find(episode, &fingerprint));
        if let Some(native) = stored
            && let Ok(parsed) = read_api_reply(&native.reply)
        {
            return Ok(TeacherTurn { turn: parsed.turn, native, usage: Usage::default() });
        }

        UNREADABLE_RETRIES.run(self.endpoint.cancellation(), || {
            match self.send_within_context(&request, history) {
                Ok(billed) => self.parse_and_record(billed, episode, &fingerprint),
                Err(error) if is_context_overflow(&error) => Ok(TeacherTurn {
                    turn: Turn::default(),
                    native: NativeReply::cut_off(),
                    usage: Usage::default(),
                }),
                Err(error) => Err(Setback::Permanent(error)),
            }
        })
    }

    /// Sends `request`. If its token limit does not fit into the teacher's context, sends `history`
    /// again without a limit, so that the turn may fill what is left of the context.
    fn send_within_context(&self, request: &ApiRequest, history: History) -> Result<BilledReply> {
        let check_budget = || self.check_budget();
        match self.endpoint.send(request, check_budget) {
            Err(error) if is_context_overflow(&error) => {
                self.endpoint.send(&self.settings.request(history, None), check_budget)
            }
            outcome => outcome,
        }
    }

    /// Adds a reply to the ledger, whether or not it can be parsed. An unreadable reply is a
    /// transient setback, unless the reply was cut off.
    fn parse_and_record(
        &self,
        billed: BilledReply,
        episode: Option<u64>,
        fingerprint: &str,
    ) -> Result<TeacherTurn, Setback> {
        let parsed = match &billed.native {
            Ok(native) => read_api_reply(&native.reply).map_err(|rejection| rejection.detail),
            Err(error) => Err(error.to_string()),
        };
        let native = billed.native.unwrap_or_default();

        let usage = Usage {
            mended: u64::from(parsed.as_ref().is_ok_and(|parsed| parsed.was_mended)),
            unreadable: u64::from(parsed.is_err() && !native.was_cut),
            ..billed.usage
        };
        let reusable = (parsed.is_ok() && episode.is_some()).then(|| native.clone());
        self.ledger.lock().add(episode.unwrap_or(0), fingerprint, usage, reusable)?;

        match parsed {
            Ok(parsed) => Ok(TeacherTurn { turn: parsed.turn, native, usage }),
            Err(_) if native.was_cut => Ok(TeacherTurn { turn: Turn::default(), native, usage }),
            Err(cause) => {
                let url = self.endpoint.url();
                Err(Setback::Transient(anyhow!("{url} sends replies that cannot be read: {cause}")))
            }
        }
    }

    fn check_budget(&self) -> Result<()> {
        let Some(key) = self.spent() else { return Ok(()) };
        let hint = "raise the budget, and run the command again";
        Err(FatalError::hinted("no budget is left", format!("`{key}` is spent"), hint))
    }
}
