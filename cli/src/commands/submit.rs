//! `arc-train submit`

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use arc_jobs::{Deadline, SubmissionFile, Submitted, WorkKind};
use arc_runfolder::checkpoint_to_submit;
use arc_settings::Strategy;
use clap::Args;
use parking_lot::Mutex;

use super::config_args::{ConfigOrLatest, adopt_from_checkpoints};
use super::job_setup::run_on_ranks;
use super::parsers::strategy_name;
use crate::figures::share;
use crate::python::cluster;
use crate::python::host;
use crate::table::facts;
use crate::terminal;

/// One year.
const MAX_MINUTES: f64 = 525_600.0;

/// A process exits by force once this share of the deadline's reserve for shutting down has gone.
const FORCED_EXIT_SHARE: f64 = 0.5;
/// The launcher waits longer than its ranks, so that rank 0 can print the summary first.
const LAUNCHER_EXIT_SHARE: f64 = 0.75;

#[derive(Args)]
pub(super) struct SubmitArgs {
    #[command(flatten)]
    config: ConfigOrLatest,
    /// The tasks to solve: Kaggle's file of challenges, or any other set. Their answers are not read
    #[arg(long)]
    tasks: String,
    /// The submission file to write
    #[arg(long, value_name = "FILE", default_value = "submission.json")]
    out: PathBuf,
    /// The time limit in minutes, counted from the start of the command
    #[arg(long, value_name = "M", value_parser = parse_minutes)]
    minutes: Duration,
    /// The checkpoint that solves the tasks: base, sft, rl, best, a step such as rl/step-000010, an
    /// adapter's folder, or teacher [default: the last stage that has an adapter]
    #[arg(long, value_name = "NAME")]
    checkpoint: Option<String>,
    /// The strategy for dividing episodes among the tasks [default: submit.strategy]
    #[arg(long, value_parser = strategy_name())]
    strategy: Option<Strategy>,
    /// Print the summary as JSON: {"tasks": ..., "answered": ..., "decided": ..., ...}
    #[arg(long)]
    json: bool,
}

impl SubmitArgs {
    pub(super) fn run(&self) -> Result<()> {
        let deadline = Deadline::new(self.minutes, time_since_start().unwrap_or_default());

        let config = self.config.load()?;
        let checkpoint = checkpoint_to_submit(&config.run.dir, self.checkpoint.as_deref())?;
        let mut config = adopt_from_checkpoints(config, [&checkpoint])?;
        if let Some(strategy) = self.strategy {
            config.submit.strategy = strategy;
        }

        let file = if cluster::is_follower() { None } else { Some(self.open_file()?) };
        let finisher = Arc::new(Finisher { file, json: self.json, finishing: Mutex::default() });
        let watchdog = Arc::clone(&finisher);
        std::thread::spawn(move || watchdog.exit_before(deadline));

        let result = run_on_ranks(config.for_submit(), WorkKind::Eval, |job| {
            let Some(file) = &finisher.file else {
                return Ok(());
            };
            for task in &file.challenges().unreadable {
                terminal::warn(&format!("{}; that task is not played", task.cause));
            }
            arc_jobs::submit(job, &checkpoint, file, deadline)
        });

        // A rank that exits by force makes the other ranks fail, so an error that late is expected.
        let is_time_up = deadline.until(FORCED_EXIT_SHARE).is_zero();
        if !is_time_up {
            result?;
        }
        finisher.finish()
    }

    fn open_file(&self) -> Result<SubmissionFile> {
        let challenges = host::catalog()?.without_answers(&self.tasks)?;
        SubmissionFile::open(&self.out, challenges)
    }
}

/// Closes the submission file and prints the summary, exactly once. The main thread does so after
/// the job, or the watchdog thread does when the time is nearly up.
struct Finisher {
    /// `None` on every rank but rank 0.
    file: Option<SubmissionFile>,
    json: bool,
    /// Held during [`Self::finish`], so that neither thread exits while the other is printing.
    finishing: Mutex<()>,
}

impl Finisher {
    /// Sleeps until shortly before the deadline, and then ends the process. Cancelling the job is not
    /// enough, because loading a model, an update and a server's shutdown cannot be interrupted.
    fn exit_before(&self, deadline: Deadline) {
        std::thread::sleep(deadline.until(FORCED_EXIT_SHARE));
        if cluster::is_launcher() {
            std::thread::sleep(deadline.until(LAUNCHER_EXIT_SHARE));
        }

        let _ = self.finish();
        signal_hook::low_level::exit(0);
    }

    fn finish(&self) -> Result<()> {
        let _finishing = self.finishing.lock();
        // The launcher leaves the file and the summary to rank 0.
        if cluster::is_launcher() {
            return Ok(());
        }
        let Some(summary) = self.file.as_ref().and_then(SubmissionFile::close) else {
            return Ok(());
        };

        let Submitted { prompt_too_long, failed, .. } = summary;
        let problems = [
            (prompt_too_long, "tasks are too long for the model; raise `episode.max_tokens`"),
            (failed, "episodes could not be played; run the command again"),
        ];
        for (count, problem) in problems {
            if count > 0 {
                terminal::warn(&format!("{count} {problem}"));
            }
        }
        if self.json { terminal::print_json(&summary) } else { terminal::print(&draw(&summary)) }
    }
}

fn draw(summary: &Submitted) -> String {
    let mut lines = vec![
        ("answered", share(summary.answered, summary.tasks)),
        ("by a program that fits", share(summary.fitting, summary.tasks)),
        ("decided", share(summary.decided, summary.tasks)),
    ];
    if summary.tuned > 0 {
        lines.push(("trained on", share(summary.tuned, summary.tasks)));
    }
    lines.push(("episodes", format!("{}, with {} tokens", summary.episodes, summary.tokens)));

    let ending = if summary.finished {
        "every task is settled"
    } else {
        "with tasks open; run the command again to continue"
    };
    lines.push(("ended", ending.to_owned()));
    facts(&lines)
}

/// `arc_train.launcher` stores the start time in `ARC_TRAIN_STARTED` before its slow imports. Ranks
/// inherit the variable, so all processes have the same deadline.
fn time_since_start() -> Option<Duration> {
    let nanos = std::env::var("ARC_TRAIN_STARTED").ok()?.parse().ok()?;
    let started = SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos);
    started.elapsed().ok()
}

fn parse_minutes(text: &str) -> Result<Duration, String> {
    match text.parse::<f64>() {
        Ok(minutes) if minutes > 0.0 && minutes <= MAX_MINUTES => {
            Ok(Duration::from_secs_f64(60.0 * minutes))
        }
        _ => Err(format!("it must be a number above 0, and at most {MAX_MINUTES}")),
    }
}
