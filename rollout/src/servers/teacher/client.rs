use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use arc_data::files::Fingerprint;
use arc_data::traces::{Turn, read_api_reply};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::Mutex;
use serde_json::Value;

use super::dialect::{Dialect, Feature};
use super::ledger::{Ledger, Native, Usage};
use super::requests::{History, usage_of};
use super::settings::TeacherSettings;
use crate::servers::environment::key_in;
use crate::servers::http::{Client, Failure, MOST_BYTES};
use crate::{Agent, CancellationToken, Env, EpisodeStart, FatalError, Policy, Reply, Segment};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A longer wait that a server asks for is shown.
const LONG_WAIT: Duration = Duration::from_secs(10);
/// A reply that cannot be read is paid for, so it is not asked for as often as others.
const MOST_UNREADABLE: u32 = 3;

/// One model at one endpoint.
pub struct Teacher<'a> {
    pub settings: &'a TeacherSettings,
    /// The section of the config that holds them.
    section: &'a str,
    client: Client,
    dialect: Dialect,
    ledger: Mutex<Ledger>,
    /// `Retry-After` holds for all episodes, and not only for the one that was told.
    quiet_until: Mutex<Instant>,
    warn: &'a (dyn Fn(String) + Sync),
}

impl<'a> Teacher<'a> {
    /// Makes no request yet. Replies are stored in the file `ledger`, and those of episodes whose
    /// seeds are still open are used again.
    pub fn new(
        (section, settings): (&'a str, &'a TeacherSettings),
        ledger: &Path,
        is_open: &dyn Fn(u64) -> bool,
        cancellation: &CancellationToken,
        warn: &'a (dyn Fn(String) + Sync),
    ) -> Result<Self> {
        let client =
            Client::new(&settings.url, settings.key_variable().and_then(key_in), cancellation)?;
        let ledger = Ledger::open(ledger, &settings.model, is_open)?;
        ledger.log.warning().into_iter().for_each(warn);
        let (ledger, quiet_until) = (Mutex::new(ledger), Mutex::new(Instant::now()));
        Ok(Self {
            settings,
            section,
            client,
            dialect: Dialect::default(),
            ledger,
            quiet_until,
            warn,
        })
    }

    /// The agent of one conversation. `seed` distinguishes it from others with the same messages.
    pub fn player(&self, seed: u64) -> Box<dyn Agent + '_> {
        Box::new(Dialogue {
            teacher: self,
            seed,
            natives: BTreeMap::new(),
            images: None,
            board: None,
        })
    }

    /// All that the ledger holds for this model, from earlier runs too.
    pub fn usage(&self) -> Usage {
        self.ledger.lock().total
    }

    pub fn usage_of(&self, seed: u64) -> Usage {
        self.ledger.lock().of_episode(seed)
    }

    /// Frees the replies of an episode whose result has been stored.
    pub fn forget(&self, seed: u64) {
        self.ledger.lock().forget(seed);
    }

    /// The key of the config whose budget has been reached, if one has.
    pub fn spent(&self) -> Option<String> {
        let (usage, TeacherSettings { max_cost, max_total_tokens, .. }) =
            (self.usage(), self.settings);
        let tokens = usage.input_tokens.saturating_add(usage.output_tokens);
        let by_cost =
            max_cost.filter(|most| usage.cost(self.settings) >= *most).and(Some("max_cost"));
        let by_tokens =
            max_total_tokens.filter(|most| tokens >= *most).and(Some("max_total_tokens"));
        by_cost.or(by_tokens).map(|key| format!("{}.{key}", self.section))
    }

    /// The next turn, from the ledger if it is there. Without an episode, nothing is kept.
    pub(super) fn turn(
        &self,
        history: History,
        room: usize,
        episode: Option<u64>,
    ) -> Result<(Turn, Native, Usage)> {
        // Its vocabulary may need more tokens for a text than the student's.
        let (path, body) = self.settings.request(history, Some(room + room / 4));
        let request = Fingerprint::of([path, &body.to_string()]);
        let known = episode.and_then(|episode| self.ledger.lock().find(episode, &request));
        let known = known.map(|native| (read_api_reply(&native.reply), native));
        if let Some((Ok(read), native)) = known {
            return Ok((read.turn, native, Usage::default()));
        }
        let mut unreadable = 0;
        loop {
            let mut answer = self.persist(path, &body);
            if answer.as_ref().is_err_and(is_overflow) {
                answer = self.persist(path, &self.settings.request(history, None).1);
            }
            let (native, mut usage) = match answer {
                Err(error) if is_overflow(&error) => {
                    let native = Native { reply: Value::Null, was_cut: true };
                    return Ok((Turn::default(), native, Usage::default()));
                }
                answer => answer?,
            };
            let (native, read) = match native {
                Ok(native) => {
                    (native.clone(), read_api_reply(&native.reply).map_err(|why| why.detail))
                }
                Err(fault) => {
                    (Native { reply: Value::Null, was_cut: false }, Err(fault.to_string()))
                }
            };
            usage.mended = u64::from(read.as_ref().is_ok_and(|read| read.was_mended));
            usage.unreadable = u64::from(read.is_err() && !native.was_cut);
            let kept = (read.is_ok() && episode.is_some()).then(|| native.clone());
            self.ledger.lock().add(episode.unwrap_or(0), &request, usage, kept)?;
            unreadable += 1;
            match read {
                Ok(read) => return Ok((read.turn, native, usage)),
                Err(_) if native.was_cut => return Ok((Turn::default(), native, usage)),
                Err(detail) if unreadable == MOST_UNREADABLE => {
                    let url = &self.client.url;
                    return Err(anyhow!("{url} sends replies that cannot be read: {detail}"));
                }
                Err(_) => {}
            }
        }
    }

    /// Sends a request until it is answered, with pauses that double. An answer is paid for
    /// whether or not it holds a reply.
    fn persist(&self, path: &str, body: &Value) -> Result<(Result<Native>, Usage)> {
        let (settings, section, cancellation) =
            (self.settings, self.section, &self.client.cancellation);
        let mut failures = 0;
        loop {
            let quiet_until = *self.quiet_until.lock();
            cancellation.sleep(quiet_until.saturating_duration_since(Instant::now()))?;
            if let Some(key) = self.spent() {
                let hint = "raise it, and run the command again";
                return Err(FatalError::hinted(
                    "no budget is left",
                    format!("`{key}` is spent"),
                    hint,
                ));
            }
            let timeout = Duration::from_secs_f64(settings.timeout_seconds);
            let (body, features) = self.dialect.adapt(settings, body.clone());
            let error = match self.client.call(path, Some(&body), timeout) {
                // A proxy's way to fail.
                Ok(answer) if !answer["error"].is_null() && answer["usage"].is_null() => {
                    anyhow!(
                        "{} answers with an error: {}",
                        self.client.url,
                        self.client.error_in(&answer)
                    )
                }
                Ok(answer) => return Ok((settings.reply_in(&answer), usage_of(&body, &answer))),
                Err(error) if matches!(error.downcast_ref(), Some(Failure::TooLarge { .. })) => {
                    let usage =
                        Usage { output_tokens: MOST_BYTES / 3, ..usage_of(&body, &Value::Null) };
                    return Ok((Ok(Native { reply: Value::Null, was_cut: true }), usage));
                }
                Err(error) => error,
            };
            cancellation.check()?;
            let fatal =
                |hint: String| Err(FatalError::hinted("a request has failed", &error, hint));
            let mut pause = FIRST_PAUSE.saturating_mul(1 << failures.min(16)).min(LONGEST_PAUSE);
            match error.downcast_ref() {
                Some(Failure::Refused { status: 401..=403, .. }) => {
                    return fatal(match settings.key_variable() {
                        Some(variable) => {
                            format!("put a key with credit in the variable {variable}")
                        }
                        None => {
                            format!("name the variable with its key in `{section}.key_variable`")
                        }
                    });
                }
                Some(Failure::Refused { status: 300..=399 | 404 | 405, .. }) => {
                    return fatal(format!(
                        "check `{section}.url`, which mostly ends in /v1, `api` and `model`"
                    ));
                }
                Some(&Failure::Refused {
                    status: 408 | 409 | 429 | 500.., retry_after, ..
                }) => {
                    if let Some(wait) = retry_after {
                        let mut quiet_until = self.quiet_until.lock();
                        let until = Instant::now() + wait;
                        if until > (*quiet_until).max(Instant::now()) + LONG_WAIT {
                            (self.warn)(format!(
                                "{error}; it asks us to wait {} seconds",
                                wait.as_secs()
                            ));
                        }
                        *quiet_until = (*quiet_until).max(until);
                        pause = Duration::ZERO;
                    }
                }
                Some(Failure::Refused { message, .. }) if !is_overflow(&error) => {
                    match self.dialect.learn(&features, message) {
                        None => return Err(error),
                        Some(Feature::MaxTokens) => {}
                        Some(_) => (self.warn)(format!("{error}; going on without that")),
                    }
                    continue;
                }
                Some(Failure::Refused { .. }) => return Err(error),
                Some(Failure::Unreachable { .. })
                    if failures == settings.retries && self.is_gone() =>
                {
                    return fatal(format!(
                        "start the server at `{section}.url`, and run the command again"
                    ));
                }
                _ => {}
            }
            if failures == settings.retries {
                return Err(error);
            }
            if failures == 0 {
                (self.warn)(format!("{error}; trying again"));
            }
            failures += 1;
            cancellation.sleep(pause)?;
        }
    }

    /// Tells a server that is down from a request that hangs.
    fn is_gone(&self) -> bool {
        let answer = self.client.call("/models", None, Duration::from_secs(20));
        answer.is_err_and(|error| matches!(error.downcast_ref(), Some(Failure::Unreachable { .. })))
    }
}

/// Whether the request, with the tokens that it asks for, is more than the model's context.
fn is_overflow(error: &anyhow::Error) -> bool {
    let signs = ["context length", "context size", "context window", "max_model_len", "too large"];
    matches!(error.downcast_ref(), Some(Failure::Refused { status: 400, message, .. })
        if signs.iter().any(|sign| message.contains(sign)))
}

impl Policy for Teacher<'_> {
    fn concurrency(&self) -> usize {
        self.settings.concurrency
    }

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(self.player(episode.seed))
    }
}

fn data_url(png: Vec<u8>) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png))
}

struct Dialogue<'a> {
    teacher: &'a Teacher<'a>,
    seed: u64,
    natives: BTreeMap<usize, Value>,
    /// Data URLs of the prompt's pictures, from the first turn on.
    images: Option<Vec<String>>,
    /// The data URL of a picture of the present state.
    board: Option<String>,
}

impl Agent for Dialogue<'_> {
    fn observe(&mut self, env: &mut dyn Env, _: &Segment) -> Result<()> {
        if !self.teacher.settings.images {
            return Ok(());
        }
        if self.images.is_none() {
            self.images = Some(env.prompt_pictures()?.into_iter().map(data_url).collect());
        }
        self.board = env.state_picture()?.map(data_url);
        Ok(())
    }

    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let conversation = &segment.conversation;
        let history = History {
            conversation,
            natives: &self.natives,
            images: self.images.as_deref().unwrap_or_default(),
            board: self.board.as_deref(),
        };
        let (turn, Native { reply, was_cut }, _) =
            self.teacher.turn(history, max_tokens, Some(self.seed))?;
        self.natives.insert(conversation.messages.len(), reply);
        Ok(Reply::Written { turn, was_cut })
    }

    fn next_segment(&mut self) {
        self.natives.clear();
    }
}
