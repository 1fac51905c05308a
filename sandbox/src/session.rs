use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use arc_data::files::bad_input;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::contents::Contents;
use crate::excerpt::{Excerpt, excerpt};
use crate::interpreter::Interpreter;
use crate::parent::Parent;
use crate::process::{Loss, Process, Reply};
use crate::settings::{Isolation, SandboxSettings};
use crate::turns::Turns;
use crate::{landlock_rules, syscalls};

/// After the time limit, how long code gets to stop by itself and so keep its variables.
const GRACE: Duration = Duration::from_secs(2);

/// Confined code can send no signal, and no fault of its own raises these.
const FROM_OUTSIDE: [i32; 3] = [libc::SIGKILL, libc::SIGTERM, libc::SIGHUP];

const UNCONFINED: &str = "use Linux 5.13 or later with Landlock on, or bubblewrap with user \
    namespaces; only where the whole machine is disposable, set `sandbox.isolation = \"none\"`";

type Answer<'a> = &'a mut dyn FnMut(Value) -> Result<Option<Value>>;

/// Opens sessions. One serves all the threads of a job.
pub struct Sandbox {
    settings: SandboxSettings,
    interpreter: Interpreter,
    contents: Contents,
    seccomp: Vec<u64>,
    parent: Mutex<Arc<Parent>>,
    turns: Turns,
}

/// What a session holds before it runs anything, and again after a crash.
#[derive(Clone, Debug, Serialize)]
pub struct Start {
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

#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// What it printed, on either stream, within the limit.
    pub printed: String,
    /// What a called function returned (null for a cell), or a traceback or account of a crash.
    pub result: Result<Value, String>,
    /// Whether the interpreter was lost. The next call gets a new one.
    pub variables_lost: bool,
}

impl Sandbox {
    /// Starts the warm parent, and checks that a session can be confined.
    ///
    /// Sessions read only the interpreter's and the system's libraries.
    pub fn start(settings: &SandboxSettings, contents: Contents) -> Result<Self> {
        // Each session holds three descriptors, and the usual soft limit is 1,024.
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        let interpreter =
            Interpreter::ask(settings.python.as_deref().unwrap_or(Path::new("python3")))?;
        let isolation = match (settings.isolation, landlock_rules::is_available()) {
            (Isolation::Auto, true) => Isolation::Landlock,
            (Isolation::Auto, false) => Isolation::Bubblewrap,
            (Isolation::Landlock, false) => {
                return Err(bad_input("this kernel has no Landlock", UNCONFINED));
            }
            (named, _) => named,
        };
        let confined = Self::confined(
            SandboxSettings { isolation, ..settings.clone() },
            interpreter,
            contents,
        );
        confined.map_err(|error| match (settings.isolation, isolation) {
            (Isolation::Auto, Isolation::Bubblewrap) => bad_input(
                format!("this kernel has no Landlock, and bubblewrap fails: {error:#}"),
                UNCONFINED,
            ),
            (_, Isolation::Bubblewrap) => {
                bad_input(format!("bubblewrap fails: {error:#}"), UNCONFINED)
            }
            _ => error,
        })
    }

    fn confined(
        settings: SandboxSettings,
        interpreter: Interpreter,
        contents: Contents,
    ) -> Result<Self> {
        let parent =
            Mutex::new(Arc::new(Parent::start(&interpreter, &contents, settings.isolation)?));
        let is_confined = settings.isolation != Isolation::None;
        let seccomp = if is_confined { syscalls::filter()? } else { Vec::new() };
        let sandbox =
            Self { parent, seccomp, settings, interpreter, contents, turns: Turns::new() };
        sandbox.fork(&Start::default())?;
        Ok(sandbox)
    }

    /// What confines its sessions. Never [`Isolation::Auto`].
    pub fn isolation(&self) -> Isolation {
        self.settings.isolation
    }

    /// A session. Its process is forked when it first runs something and ends when it is dropped.
    pub fn session(&self, start: Start) -> Session<'_> {
        Session { sandbox: self, start, process: None }
    }

    fn fork(&self, start: &Start) -> Result<Process> {
        let mut parent = self.parent.lock();
        if !parent.server.is_alive() {
            *parent = Arc::new(Parent::start(&self.interpreter, &self.contents, self.isolation())?);
        }
        let living = Arc::clone(&parent);
        drop(parent);
        Process::start(living, &self.settings, &self.seccomp, &serde_json::to_value(start)?)
    }
}

/// An interpreter whose variables last from one call to the next.
pub struct Session<'a> {
    sandbox: &'a Sandbox,
    start: Start,
    process: Option<Process>,
}

impl Session<'_> {
    /// Runs a cell, and prints the value of its last expression as a notebook does.
    pub fn run(&mut self, code: &str) -> Result<Outcome> {
        self.run_answering(code, &mut |_| Ok(None))
    }

    /// The same for code that calls `_ask`. `answer` gets each question, and its time is not
    /// charged. It must bound their number: `None` ends the interpreter.
    pub fn run_answering(&mut self, code: &str, answer: Answer) -> Result<Outcome> {
        self.request(json!({"code": code}), answer)
    }

    /// Runs code of ours among the session's variables. It is in no traceback, and has the
    /// function `_ask`, which takes and returns plain data.
    pub fn load(&mut self, source: &str) -> Result<Outcome> {
        self.request(json!({"source": source}), &mut |_| Ok(None))
    }

    /// Calls a function that a cell defined. Its result must be plain data or numpy arrays.
    pub fn call(&mut self, function: &str, argument: &impl Serialize) -> Result<Outcome> {
        self.request(json!({"function": function, "argument": argument}), &mut |_| Ok(None))
    }

    fn request(&mut self, mut request: Value, answer: Answer) -> Result<Outcome> {
        let settings = &self.sandbox.settings;
        request["seconds"] = settings.timeout_seconds.into();
        let mut left = Duration::try_from_secs_f64(settings.timeout_seconds)? + GRACE;
        let _turn = self.sandbox.turns.wait();
        let mut process = match self.process.take() {
            Some(process) => process,
            None => self.sandbox.fork(&self.start)?,
        };
        let mut printed = Excerpt::new(settings.output_bytes);
        let reply = loop {
            match process.exchange(format!("{request}\n").as_bytes(), &mut left, &mut printed)? {
                Ok(Reply { ask: Some(_), .. }) if left.is_zero() => break Err(Loss::TimedOut),
                Ok(Reply { ask: Some(question), .. }) => match answer(question)? {
                    Some(answer) => request = answer,
                    None => break Err(Loss::Refused),
                },
                reply => break reply,
            }
        };
        let result = match reply {
            Ok(reply) => {
                self.process = Some(process);
                reply.error.map_or(Ok(reply.value), |e| Err(excerpt(&e, settings.output_bytes)))
            }
            Err(loss) => {
                let (has_died, status) =
                    (matches!(loss, Loss::Ended) && process.has_died(), process.end()?);
                ensure!(
                    !has_died || !FROM_OUTSIDE.contains(&-status),
                    "a session was ended from outside by signal {}, as for want of memory",
                    -status
                );
                Err(account(&loss, status, settings))
            }
        };
        Ok(Outcome { printed: printed.text(), result, variables_lost: self.process.is_none() })
    }
}

fn account(loss: &Loss, status: i32, settings: &SandboxSettings) -> String {
    let SandboxSettings { timeout_seconds, scratch_mb, .. } = settings;
    match loss {
        Loss::TimedOut => {
            format!(
                "TimeoutError: the code ran for more than {timeout_seconds} seconds and was killed"
            )
        }
        Loss::ScratchFull => format!("The code wrote more than {scratch_mb} MB and was killed"),
        Loss::ReplyTooLarge => "The result is too large".to_owned(),
        Loss::Garbled => "The code broke the interpreter's connection".to_owned(),
        Loss::Refused => "The code asked for what it may not, and was killed".to_owned(),
        Loss::Ended if status >= 0 => format!("The interpreter exited with status {status}"),
        Loss::Ended if status == -libc::SIGSEGV => {
            "The interpreter crashed with a segmentation fault".to_owned()
        }
        Loss::Ended => format!("The interpreter was ended by signal {}", -status),
    }
}
