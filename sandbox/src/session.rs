//! A session: a confined Python interpreter whose variables last from one call to the next.
//!
//! If the code crashes or has to be killed, the call's [`CallOutcome`] says so, and the next call gets a
//! new process.

use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::excerpt::{Excerpt, excerpt};
use crate::process::{Fault, Process, Reply};
use crate::semaphore::Semaphore;
use crate::settings::SandboxSettings;
use crate::spawner::Spawner;

/// At the timeout, Python interrupts the code and the session keeps its variables. A process that
/// has still not replied this much later is killed.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// Signals that must have come from outside the sandbox. Confined code can send no signal, and none
/// of its own errors raises one of these.
const EXTERNAL_SIGNALS: [i32; 3] = [libc::SIGKILL, libc::SIGTERM, libc::SIGHUP];

/// Takes a question that the running code passed to `_ask`, and returns the answer.
type QuestionHandler<'a> = &'a mut dyn FnMut(Value) -> Result<Option<Value>>;

/// The state of a session before it runs anything, and again after a crash.
#[derive(Clone, Debug, Serialize)]
pub struct Start {
    /// The global variables.
    pub variables: Map<String, Value>,
    /// Seeds `random` and `numpy.random`.
    pub seed: u64,
    /// The value of `__name__`.
    pub module_name: &'static str,
}

impl Default for Start {
    fn default() -> Self {
        Self { variables: Map::new(), seed: 0, module_name: "__main__" }
    }
}

/// What happened in one call of a session.
#[derive(Clone, Debug, PartialEq)]
pub struct CallOutcome {
    /// What the code printed to stdout and stderr, shortened to `output_bytes`.
    pub printed: String,
    /// On success, the value that a called function returned, or null for a cell. On failure, a
    /// traceback or a description of the crash.
    pub result: Result<Value, String>,
    /// Whether the process was lost, so that the next call begins again from the [`Start`].
    pub variables_lost: bool,
}

/// An interpreter whose variables last from one call to the next.
pub struct Session<'a> {
    spawner: &'a Spawner,
    running_calls: &'a Semaphore,
    start: Start,
    /// `None` before the first call, and after a crash.
    process: Option<Process>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(spawner: &'a Spawner, running_calls: &'a Semaphore, start: Start) -> Self {
        Self { spawner, running_calls, start, process: None }
    }

    /// Runs a cell, and prints the value of its last expression as a notebook does.
    pub fn run(&mut self, code: &str) -> Result<CallOutcome> {
        self.request(json!({"code": code}), &mut refuse_question)
    }

    /// Runs a cell that may call `_ask`. `answer` gets each question, and the time that it takes
    /// does not count against the timeout. It must therefore bound the number of questions, by
    /// returning `None`, which kills the interpreter.
    pub fn run_answering(&mut self, code: &str, answer: QuestionHandler) -> Result<CallOutcome> {
        self.request(json!({"code": code}), answer)
    }

    /// Runs the caller's own helper code among the session's variables. Its frames appear in no
    /// traceback, and it can use the function `_ask`, which takes and returns JSON data.
    pub fn load(&mut self, source: &str) -> Result<CallOutcome> {
        self.request(json!({"source": source}), &mut refuse_question)
    }

    /// Calls a function that a cell defined. Its result must be JSON data or numpy arrays.
    pub fn call(&mut self, function: &str, argument: &impl Serialize) -> Result<CallOutcome> {
        self.request(json!({"function": function, "argument": argument}), &mut refuse_question)
    }

    fn request(&mut self, mut request: Value, answer: QuestionHandler) -> Result<CallOutcome> {
        let settings = &self.spawner.settings;
        request["seconds"] = settings.timeout_seconds.into();
        let time_limit = Duration::try_from_secs_f64(settings.timeout_seconds)? + GRACE_PERIOD;

        let _permit = self.running_calls.acquire();
        let mut process = match self.process.take() {
            Some(process) => process,
            None => self.spawner.spawn(&serde_json::to_value(&self.start)?)?,
        };

        let mut printed = Excerpt::new(settings.output_bytes);
        let reply = run_to_completion(&mut process, request, time_limit, &mut printed, answer)?;
        let result = match reply {
            Ok(reply) => {
                self.process = Some(process);
                match reply.error {
                    Some(traceback) => Err(excerpt(&traceback, settings.output_bytes)),
                    None => Ok(reply.value),
                }
            }
            Err(fault) => {
                let status = end_after_fault(process, &fault)?;
                Err(describe_fault(&fault, status, settings))
            }
        };
        Ok(CallOutcome { printed: printed.text(), result, variables_lost: self.process.is_none() })
    }
}

fn refuse_question(_question: Value) -> Result<Option<Value>> {
    Ok(None)
}

/// Sends the request, and answers the code's questions until its final reply comes.
fn run_to_completion(
    process: &mut Process,
    request: Value,
    mut time_left: Duration,
    printed: &mut Excerpt,
    answer: QuestionHandler,
) -> Result<Result<Reply, Fault>> {
    let mut message = request;
    loop {
        let line = format!("{message}\n");
        let question = match process.exchange(line.as_bytes(), &mut time_left, printed)? {
            Ok(Reply { ask: Some(question), .. }) => question,
            final_reply => return Ok(final_reply),
        };

        if time_left.is_zero() {
            return Ok(Err(Fault::TimedOut));
        }
        match answer(question)? {
            Some(response) => message = response,
            None => return Ok(Err(Fault::QuestionRefused)),
        }
    }
}

/// Kills the process, and returns its exit status or minus the signal that ended it. Fails if
/// something outside the sandbox killed the process first, because the code is then not to blame.
fn end_after_fault(mut process: Process, fault: &Fault) -> Result<i32> {
    let was_already_dead = matches!(fault, Fault::ChannelClosed) && process.has_died();
    let status = process.end()?;

    let signal = -status;
    if was_already_dead && EXTERNAL_SIGNALS.contains(&signal) {
        bail!(
            "a session was ended from outside by signal {signal}; the machine may be out of memory"
        );
    }
    Ok(status)
}

/// The model reads these texts as the result of its tool call.
fn describe_fault(fault: &Fault, status: i32, settings: &SandboxSettings) -> String {
    let SandboxSettings { timeout_seconds, scratch_mb, .. } = settings;
    match fault {
        Fault::TimedOut => {
            format!(
                "TimeoutError: the code ran for more than {timeout_seconds} seconds and was killed"
            )
        }
        Fault::ScratchFull => format!("The code wrote more than {scratch_mb} MB and was killed"),
        Fault::ReplyTooLarge => "The result is too large".to_owned(),
        Fault::GarbledReply => "The code broke the interpreter's connection".to_owned(),
        Fault::QuestionRefused => "The code asked for what it may not, and was killed".to_owned(),
        Fault::ChannelClosed if status >= 0 => {
            format!("The interpreter exited with status {status}")
        }
        Fault::ChannelClosed if status == -libc::SIGSEGV => {
            "The interpreter crashed with a segmentation fault".to_owned()
        }
        Fault::ChannelClosed => format!("The interpreter was ended by signal {}", -status),
    }
}
