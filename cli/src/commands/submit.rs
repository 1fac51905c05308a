use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use arc_jobs::{Deadline, SubmissionFile, Submitted};
use arc_runfolder::checkpoint_to_submit;
use arc_settings::Strategy;
use clap::Args;
use parking_lot::Mutex;

use super::options::{AnyConfig, for_checkpoints, on_ranks, strategies};
use crate::python::cluster::{self, Work};
use crate::python::host;
use crate::table::{facts, share};
use crate::terminal;

/// A year.
const MOST_MINUTES: f64 = 525_600.0;

#[derive(Args)]
pub(super) struct Submit {
    #[command(flatten)]
    config: AnyConfig,
    /// Kaggle's file of challenges, or any other set of tasks. No answers are read
    #[arg(long)]
    tasks: String,
    /// The file to write
    #[arg(long, value_name = "FILE", default_value = "submission.json")]
    out: PathBuf,
    /// End within this time, counted from the command's start
    #[arg(long, value_name = "M", value_parser = minutes)]
    minutes: Duration,
    /// base, sft, rl, best, a step such as rl/step-000010, an adapter's folder, or teacher
    /// [default: the last stage that has an adapter]
    #[arg(long, value_name = "NAME")]
    checkpoint: Option<String>,
    /// How episodes are divided among the tasks [default: submit.strategy]
    #[arg(long, value_parser = strategies())]
    strategy: Option<Strategy>,
    /// Print {"tasks": ..., "answered": ..., "decided": ..., ...}
    #[arg(long)]
    json: bool,
}

/// The end of the command, which comes once: after the job, or when the time is nearly up.
struct Ending {
    /// Only the first rank has it.
    file: Option<SubmissionFile>,
    json: bool,
    turn: Mutex<()>,
}

impl Submit {
    pub(super) fn run(&self) -> Result<()> {
        let deadline = Deadline::new(self.minutes, time_since_start());
        let config = self.config.load()?;
        let checkpoint = checkpoint_to_submit(&config.run.dir, self.checkpoint.as_deref())?;
        let mut config = for_checkpoints(config, [&checkpoint])?;
        config.submit.strategy = self.strategy.unwrap_or(config.submit.strategy);
        let file = (!cluster::is_follower()).then(|| self.open()).transpose()?;
        let ending = Arc::new(Ending { file, json: self.json, turn: Mutex::default() });
        let watchdog = Arc::clone(&ending);
        std::thread::spawn(move || watchdog.force(deadline));
        let result = on_ranks(config.for_submit(), Work::Eval, |job| {
            ending.file.iter().try_for_each(|file| {
                for task in &file.challenges().unreadable {
                    terminal::warn(&format!("{}; that task is not played", task.cause));
                }
                arc_jobs::submit(job, &checkpoint, file, deadline)
            })
        });
        // Ranks that are ended by force take the others with them.
        result.or_else(|error| if deadline.until(0.5).is_zero() { Ok(()) } else { Err(error) })?;
        ending.report()
    }

    fn open(&self) -> Result<SubmissionFile> {
        SubmissionFile::open(&self.out, host::catalog()?.without_answers(&self.tasks)?)
    }
}

impl Ending {
    /// Loading a model, an update or a server's shutdown cannot be interrupted.
    fn force(&self, deadline: Deadline) {
        std::thread::sleep(deadline.until(0.5));
        if cluster::has_launched() {
            std::thread::sleep(deadline.until(0.75));
        }
        let _ = self.report();
        signal_hook::low_level::exit(0);
    }

    fn report(&self) -> Result<()> {
        let _turn = self.turn.lock();
        let own = self.file.as_ref().filter(|_| !cluster::has_launched());
        let Some(done) = own.and_then(SubmissionFile::close) else { return Ok(()) };
        for (count, what) in [
            (done.prompt_too_long, "tasks are too long for the model; raise `episode.max_tokens`"),
            (done.failed, "episodes could not be played; run the command again"),
        ] {
            if count > 0 {
                terminal::warn(&format!("{count} {what}"));
            }
        }
        if self.json { terminal::print_json(&done) } else { terminal::print(&draw(&done)) }
    }
}

fn draw(done: &Submitted) -> String {
    let mut lines = vec![
        ("answered", share(done.answered, done.tasks)),
        ("by a program that fits", share(done.fitting, done.tasks)),
        ("decided", share(done.decided, done.tasks)),
    ];
    lines.extend((done.tuned > 0).then(|| ("trained on", share(done.tuned, done.tasks))));
    lines.push(("episodes", format!("{}, with {} tokens", done.episodes, done.tokens)));
    let end = if done.finished {
        "every task is settled"
    } else {
        "with tasks open; running it again goes on"
    };
    lines.push(("ended", end.to_owned()));
    facts(&lines)
}

/// `arc_train.launcher` notes the time before it imports anything, and ranks inherit the note.
fn time_since_start() -> Duration {
    let started = std::env::var("ARC_TRAIN_STARTED").ok().and_then(|nanos| nanos.parse().ok());
    let started = started.map(|nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos));
    started.and_then(|time| time.elapsed().ok()).unwrap_or_default()
}

fn minutes(text: &str) -> Result<Duration, String> {
    match text.parse::<f64>() {
        Ok(minutes) if minutes > 0.0 && minutes <= MOST_MINUTES => {
            Ok(Duration::from_secs_f64(60.0 * minutes))
        }
        _ => Err(format!("it must be a number above 0, and at most {MOST_MINUTES}")),
    }
}
