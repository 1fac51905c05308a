//! Sends requests to a teacher's API, and decides which failures are retried and which end the job.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;

use super::dialect::{AdaptedBody, Dialect, Feature};
use super::replies::BilledReply;
use super::requests::ApiRequest;
use super::settings::TeacherSettings;
use crate::retry::{RetryPolicy, Setback};
use crate::servers::http::{Client, HttpError};
use crate::servers::keys::key_from_variable;
use crate::{CancellationToken, FatalError};

const BACKOFF: RetryPolicy =
    RetryPolicy::exponential(Duration::from_millis(250), Duration::from_secs(60));
/// A `Retry-After` that extends the pause by more than this is shown to the user.
const NOTABLE_WAIT: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// How providers say that a request does not fit into the model's context.
const OVERFLOW_PHRASES: [&str; 5] =
    ["context length", "context size", "context window", "max_model_len", "too large"];

/// A teacher's API, shared by all episodes.
pub(super) struct Endpoint<'a> {
    settings: &'a TeacherSettings,
    /// The name of the config section that holds `settings`, for hints.
    section: &'a str,
    client: Client,
    dialect: Dialect,
    /// A `Retry-After` pauses all episodes, and not only the episode that received it.
    paused_until: Mutex<Instant>,
    warn: &'a (dyn Fn(String) + Sync),
}

impl<'a> Endpoint<'a> {
    pub(super) fn new(
        section: &'a str,
        settings: &'a TeacherSettings,
        cancellation: &CancellationToken,
        warn: &'a (dyn Fn(String) + Sync),
    ) -> Result<Self> {
        let key = settings.key_variable().and_then(key_from_variable);
        Ok(Self {
            settings,
            section,
            client: Client::new(&settings.url, key, cancellation)?,
            dialect: Dialect::default(),
            paused_until: Mutex::new(Instant::now()),
            warn,
        })
    }

    pub(super) fn url(&self) -> &str {
        &self.client.url
    }

    pub(super) fn cancellation(&self) -> &CancellationToken {
        &self.client.cancellation
    }

    /// Sends `request` until it is answered, with exponential backoff. `check_budget` runs before
    /// every attempt, because other episodes may spend the budget during a wait.
    pub(super) fn send(
        &self,
        request: &ApiRequest,
        check_budget: impl Fn() -> Result<()>,
    ) -> Result<BilledReply> {
        let policy = BACKOFF.max_retries(self.settings.retries as usize);
        let warn = |error: &anyhow::Error| (self.warn)(format!("{error}; trying again"));
        let outcome = policy.run_with_warning(self.cancellation(), warn, || {
            let paused_until = *self.paused_until.lock();
            self.cancellation().sleep(paused_until.saturating_duration_since(Instant::now()))?;
            check_budget()?;
            self.send_once(request)
        });

        match outcome {
            Err(error) if is_unreachable(&error) && self.is_down() => {
                let section = self.section;
                let hint =
                    format!("start the server at `{section}.url`, and run the command again");
                Err(fatal(&error, hint))
            }
            outcome => outcome,
        }
    }

    fn send_once(&self, request: &ApiRequest) -> Result<BilledReply, Setback> {
        let timeout = Duration::from_secs_f64(self.settings.timeout_seconds);
        let AdaptedBody { body, features } =
            self.dialect.adapt(self.settings, request.body.clone());

        let error = match self.client.call(request.path, Some(&body), timeout) {
            // Some proxies report an error with status 200.
            Ok(response) if !response["error"].is_null() && response["usage"].is_null() => {
                let message = self.client.error_message(&response);
                anyhow!("{} answers with an error: {message}", self.url())
            }
            Ok(response) => return Ok(BilledReply::read(self.settings.api, &body, &response)),
            Err(error) if matches!(error.downcast_ref(), Some(HttpError::TooLarge { .. })) => {
                return Ok(BilledReply::too_large(&body));
            }
            Err(error) => error,
        };

        self.cancellation().check()?;
        Err(self.classify(error, &features))
    }

    /// Decides what follows a failed request that used the optional `features`.
    fn classify(&self, error: anyhow::Error, features: &[Feature]) -> Setback {
        let Some(HttpError::Refused { status, message, retry_after, .. }) = error.downcast_ref()
        else {
            return Setback::Transient(error);
        };
        let section = self.section;

        match status {
            401..=403 => {
                let hint = match self.settings.key_variable() {
                    Some(variable) => format!("put a key with credit in the variable {variable}"),
                    None => format!("name the API key's variable in `{section}.key_variable`"),
                };
                Setback::Permanent(fatal(&error, hint))
            }
            300..=399 | 404 | 405 => {
                let hint = format!(
                    "check `{section}.url`, which usually ends in /v1, `{section}.api` and \
                     `{section}.model`"
                );
                Setback::Permanent(fatal(&error, hint))
            }
            408 | 409 | 429 | 500.. => match *retry_after {
                Some(wait) => {
                    self.pause_all_episodes(wait, &error);
                    Setback::RetryAfter(error, wait)
                }
                None => Setback::Transient(error),
            },
            _ if is_context_overflow(&error) => Setback::Permanent(error),
            _ => match self.dialect.drop_refused_feature(features, message) {
                None => Setback::Permanent(error),
                // `max_tokens` only repeats another field, so the user loses nothing.
                Some(Feature::MaxTokens) => Setback::Immediate,
                Some(_) => {
                    (self.warn)(format!("{error}; going on without that"));
                    Setback::Immediate
                }
            },
        }
    }

    fn pause_all_episodes(&self, wait: Duration, cause: &anyhow::Error) {
        let mut paused_until = self.paused_until.lock();
        let now = Instant::now();
        let current_end = (*paused_until).max(now);
        let requested_end = now + wait;

        if requested_end > current_end + NOTABLE_WAIT {
            (self.warn)(format!("{cause}; the server asks us to wait {} seconds", wait.as_secs()));
        }
        *paused_until = current_end.max(requested_end);
    }

    /// Tells a server that is down from a server on which only one request hangs.
    fn is_down(&self) -> bool {
        self.client.call("/models", None, PING_TIMEOUT).is_err_and(|error| is_unreachable(&error))
    }
}

/// Whether the prompt and the requested tokens together exceed the model's context.
pub(super) fn is_context_overflow(error: &anyhow::Error) -> bool {
    let Some(HttpError::Refused { status: 400, message, .. }) = error.downcast_ref() else {
        return false;
    };
    OVERFLOW_PHRASES.iter().any(|phrase| message.contains(phrase))
}

fn is_unreachable(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(HttpError::Unreachable { .. }))
}

fn fatal(cause: &anyhow::Error, hint: String) -> anyhow::Error {
    FatalError::hinted("a request has failed", cause, hint)
}
