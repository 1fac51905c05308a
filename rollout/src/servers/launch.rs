//! Starts servers with the flags that RL needs, starts again one that dies, and stops them all.

use arc_data::files::failure;
use std::fs::File;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use arc_data::files::bad_input;
use rustix::process::{Pid, Signal, kill_process_group, set_parent_process_death_signal};
use serde_json::{Map, Value};

use crate::servers::api::ServerApi;
use crate::servers::settings::ServerSettings;

const BETWEEN_LOOKS: Duration = Duration::from_millis(100);
const STOPPING: Duration = Duration::from_secs(20);
const MOST_RESTARTS: usize = 5;
/// The only values that vLLM accepts for `--max-lora-rank`.
const VLLM_RANKS: [u32; 9] = [1, 8, 16, 32, 64, 128, 256, 320, 512];

pub struct Launch<'a> {
    pub settings: &'a ServerSettings,
    /// What they must ask of every request.
    pub key: &'a str,
    pub model: &'a Path,
    /// `bfloat16` or `float32`.
    pub dtype: &'a str,
    /// Keys that replace those of the model's `config.json`.
    pub overrides: Option<Map<String, Value>>,
    pub rank: u32,
    pub max_tokens: usize,
    /// For each server, its `CUDA_VISIBLE_DEVICES`.
    pub gpus: Vec<String>,
    pub host: &'a str,
    /// The first server's port, which the others count up from. By default free ones.
    pub port: Option<u16>,
    pub logs: &'a Path,
}

/// Servers that run until this is dropped, or the process ends in any way.
pub struct Launched {
    pub urls: Vec<String>,
    death: Arc<OnceLock<Death>>,
    keeper: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Launch<'_> {
    /// Returns once the processes exist. They answer minutes later.
    pub fn start(&self) -> Result<Launched> {
        std::fs::create_dir_all(self.logs)?;
        let ports = self.ports()?;
        let plan = |(&port, gpus): (&u16, &String)| {
            Ok((self.command(port, gpus)?, self.logs.join(format!("{}-{port}.log", self.host))))
        };
        let plans = ports.iter().zip(&self.gpus).map(plan).collect::<Result<Vec<_>>>()?;
        let death = Arc::new(OnceLock::new());
        let ((started, outcome), (stop, stopped), note) = (channel(), channel(), death.clone());
        // The parent-death signal fires when the forking thread ends, so that thread must stay.
        let keeper = std::thread::spawn(move || {
            match plans.into_iter().map(Process::start).collect() {
                Ok(processes) => {
                    let _ = started.send(Ok(()));
                    keep(processes, &stopped, &note);
                }
                Err(error) => drop(started.send(Err(error))),
            };
        });
        outcome.recv()??;
        let urls = ports.iter().map(|port| format!("http://{}:{port}", self.host)).collect();
        Ok(Launched { urls, death, keeper: Some((stop, keeper)) })
    }

    fn ports(&self) -> Result<Vec<u16>> {
        let bind = |index: usize| {
            let port = self.port.map_or(0, |first| first.saturating_add(index as u16));
            TcpListener::bind((self.host, port)).map_err(|error| {
                let message = format!("cannot listen on {}:{port}: {error}", self.host);
                bad_input(message, "choose another")
            })
        };
        let held: Vec<TcpListener> = (0..self.gpus.len()).map(bind).collect::<Result<_>>()?;
        held.iter().map(|listener| Ok(listener.local_addr()?.port())).collect()
    }

    fn command(&self, port: u16, gpus: &str) -> Result<Command> {
        let settings = self.settings;
        let (tokens, each) = (self.max_tokens, settings.gpus_each);
        let (flags, overriding) = if settings.api == ServerApi::Sglang {
            let flags = format!(
                "--context-length {tokens} --tp-size {each} --max-lora-rank {} \
                 --lora-target-modules q_proj k_proj v_proj o_proj gate_proj up_proj down_proj",
                self.rank
            );
            (flags, "--json-model-override-args")
        } else {
            let rank = VLLM_RANKS.into_iter().find(|rank| *rank >= self.rank).unwrap_or(self.rank);
            // The versions that are being played, and the next one.
            let adapters = settings.staleness + 2;
            let flags = format!(
                "--max-model-len {tokens} --tensor-parallel-size {each} --max-lora-rank {rank} \
                 --max-loras {adapters} --enable-prefix-caching"
            );
            (flags, "--hf-overrides")
        };
        let words = settings.words();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).arg(self.model).args(flags.split(' '));
        command.args([
            "--enable-lora",
            "--dtype",
            self.dtype,
            "--host",
            self.host,
            "--port",
            &port.to_string(),
        ]);
        if let Some(keys) = &self.overrides {
            command.arg(overriding).arg(Value::from(keys.clone()).to_string());
        }
        if settings.api == ServerApi::Sglang {
            // It reads this key from no variable. Loading an adapter needs its admin key too.
            command.args(["--api-key", self.key]);
        } else {
            command.env("VLLM_API_KEY", self.key);
        }
        command.args(&settings.flags);
        settings.set_environment(&mut command)?;
        command.env("CUDA_VISIBLE_DEVICES", gpus).env("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1");
        // SAFETY: the closure makes one system call, and touches no memory of the parent's.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        command.stdin(Stdio::null()).process_group(0);
        Ok(command)
    }
}

/// How the first server to die has ended.
struct Death {
    account: String,
    log: PathBuf,
}

impl Launched {
    /// Fails if any server has died since the start.
    pub fn check(&self) -> Result<()> {
        let Some(death) = self.death.get() else { return Ok(()) };
        Err(failure(&death.account, format!("its log is {}", death.log.display())))
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        if let Some((stop, keeper)) = self.keeper.take() {
            drop(stop);
            let _ = keeper.join();
        }
    }
}

fn keep(mut processes: Vec<Process>, stop: &Receiver<()>, death: &OnceLock<Death>) {
    while stop.recv_timeout(BETWEEN_LOOKS) == Err(RecvTimeoutError::Timeout) {
        for process in &mut processes {
            let Some(Ok(Some(status))) = process.child.as_mut().map(Child::try_wait) else {
                continue;
            };
            let line = last_line(&process.log);
            let _ = death.set(Death {
                account: format!("a server has ended ({status}): {line}"),
                log: process.log.clone(),
            });
            process.kill();
            if process.starts <= MOST_RESTARTS {
                let _ = process.spawn();
            }
        }
    }
    processes.iter().for_each(|process| process.signal(Signal::TERM));
    let asked = Instant::now();
    let runs = |process: &mut Process| {
        matches!(process.child.as_mut().map(Child::try_wait), Some(Ok(None)))
    };
    while processes.iter_mut().any(runs) && asked.elapsed() < STOPPING {
        std::thread::sleep(BETWEEN_LOOKS);
    }
}

fn last_line(log: &Path) -> String {
    let text = std::fs::read(log).unwrap_or_default();
    String::from_utf8_lossy(&text).trim_end().lines().last().unwrap_or_default().to_owned()
}

struct Process {
    command: Command,
    log: PathBuf,
    child: Option<Child>,
    starts: usize,
}

impl Process {
    fn start((command, log): (Command, PathBuf)) -> Result<Self> {
        let mut process = Self { command, log, child: None, starts: 0 };
        process.spawn().map(|()| process)
    }

    fn spawn(&mut self) -> Result<()> {
        let log = File::options().create(true).append(true).open(&self.log);
        let log = log.with_context(|| format!("cannot write {}", self.log.display()))?;
        let child = self.command.stdout(log.try_clone()?).stderr(log).spawn().map_err(|error| {
            bad_input(
                format!("cannot start `{}`: {error}", self.command.get_program().display()),
                "install the server in an environment of its own and name it in `servers.command`, \
                 or give `servers.urls`, or set `servers.api` to \"none\"",
            )
        })?;
        (self.child, self.starts) = (Some(child), self.starts + 1);
        Ok(())
    }

    /// Signals the process group, which holds the engine's workers too.
    fn signal(&self, signal: Signal) {
        if let Some(child) = &self.child {
            let _ = kill_process_group(Pid::from_child(child), signal);
        }
    }

    fn kill(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.child.take().map(|mut child| child.wait());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
