use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use arc_envs::EnvTask;
use arc_envs::games::{GameResult, Watcher};
use arc_envs::puzzles::generators::Verdicts;
use arc_rollout::Trajectory;
use arc_runfolder::{RunFolder, TEACHER, legacy_chat_format};
use arc_settings::Config;
use arc_trainer::ranks::Collective;

use crate::distill::{DistillPilot, Distiller, Yield};
use crate::eval::{Evaluation, Evaluator, play_games};
use crate::export::{ExportKind, export};
use crate::iterate::rounds;
use crate::rl::{self, Pilot, RlSetup};
use crate::setup::{Environments, Host, Machine, Plan, Servers, Setup};
use crate::sft::sft;
use crate::solve::{Listener, solve};
use crate::submit::{Deadline, SubmissionFile, submit};
use crate::synthesize::synthesize;

pub struct Job(Setup);

impl Job {
    /// Checks the config, and reads the model's config and tokenizer.
    pub fn new(config: Config, host: Host) -> Result<Self> {
        Self::with_machine(config, host, Machine::default())
    }

    /// The same, with what the host knows of the machine. The transformers back end needs that.
    pub fn with_machine(config: Config, host: Host, machine: Machine) -> Result<Self> {
        let format = legacy_chat_format(&config.run.dir);
        Setup::new(config, host, machine, format).map(Self)
    }

    /// The same job on another machine.
    pub fn on(mut self, machine: Machine) -> Self {
        self.0.machine = machine;
        self
    }

    pub fn follow(&self, collective: &dyn Collective) -> Result<()> {
        self.0.workers().follow(collective)
    }

    pub fn plan(&self) -> Result<Plan> {
        for stage in ["rl", "sft"] {
            let start = self.0.config.start_of(stage);
            // The run's own may be still to come.
            if (stage == "rl" && (start == "sft" || start.starts_with("sft/step-")))
                || self.run().has_begun(stage)
            {
                continue;
            }
            let adapter =
                self.run().find_adapter(start).with_context(|| format!("`{stage}.start_from`"))?;
            adapter.iter().try_for_each(|folder| self.run().check_adapter_for_plan(folder))?;
        }
        self.0.plan()
    }

    /// Collects the teacher's verified traces. Running it again makes only the missing attempts.
    pub fn distill(&self) -> Result<Yield> {
        self.run().logged("distill", || Distiller::new(&self.0)?.distill())
    }

    /// The same with a checkpoint as its own teacher. It is named, and samples, as for `eval`.
    pub fn distill_with(&self, checkpoint: &str) -> Result<Yield> {
        let name = self.run().resolve(checkpoint)?;
        if name == TEACHER {
            return self.distill();
        }
        self.run()
            .logged("distill", || Distiller::new(&self.0)?.distill_with(&name, self.0.workers()))
    }

    /// The configs of the rounds of expert iteration. Each is for [`Job::distill_with`] its
    /// `sft.start_from`, and then [`Job::sft`].
    pub fn rounds(&self) -> Result<Vec<Config>> {
        rounds(&self.0.config, self.run())
    }

    /// Makes the first attempt at `count` random tasks. They count towards a later `distill`.
    pub fn distill_pilot(&self, count: usize) -> Result<DistillPilot> {
        self.run().logged("distill", || Distiller::new(&self.0)?.pilot(count))
    }

    /// Has models turn `count` ideas into puzzle programs in `out`. `concepts` is a file with one
    /// on each line. Running it again works only on the ideas that have no verdict.
    pub fn synthesize(
        &self,
        count: usize,
        concepts: Option<&Path>,
        out: &Path,
    ) -> Result<Verdicts> {
        synthesize(self.run(), self.0.teachers(), self.0.puzzles(), count, concepts, out)
    }

    /// Trains, or resumes training, the run's SFT adapter.
    pub fn sft(&self) -> Result<()> {
        let (settings, workers, run) = (&self.0.config.sft, self.0.workers(), self.run());
        run.logged("sft", || sft(settings, self.0.datasets(), workers, run))
    }

    /// Trains, or resumes training, the run's RL adapter.
    pub fn rl(&self) -> Result<()> {
        self.run().logged("rl", || rl::rl(&RlSetup::new(&self.0, false)?, None))
    }

    /// The same from that step's checkpoint. Later ones are set aside. 0 is the start.
    pub fn rl_from(&self, step: u64) -> Result<()> {
        self.run().logged("rl", || rl::rl(&RlSetup::new(&self.0, step == 0)?, Some(step)))
    }

    /// Hands `take` the figures of a first step of RL, and then fails if it had nothing to
    /// reinforce. No adapter, checkpoint or metric is stored.
    pub fn pilot(&self, take: impl FnOnce(&Pilot) -> Result<()>) -> Result<()> {
        rl::pilot(&RlSetup::new(&self.0, true)?, take)
    }

    pub fn serve(
        &self,
        host: &str,
        port: u16,
        take: impl FnOnce(&[String]) -> Result<()>,
    ) -> Result<()> {
        Servers::of(self.0.workers()).serve(host, port, take)
    }

    /// Scores `base`, `sft`, `rl`, `best`, checkpoints such as `rl/step-000010`, adapter folders or
    /// `teacher`, and hands on each result. No names stand for those of the first three that exist.
    pub fn eval(&self, names: &[String], take: impl FnMut(Evaluation) -> Result<()>) -> Result<()> {
        let names = self.run().checkpoints_named(names)?;
        self.run().logged("eval", || Evaluator::new(&self.0)?.evaluate_all(&names, take))
    }

    /// The same, after the stored evaluation in `other`, which each is then compared with. That is
    /// another run's folder, or one of the folders in its `eval`.
    pub fn eval_versus(
        &self,
        names: &[String],
        other: &Path,
        mut take: impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<()> {
        let names = self.run().checkpoints_named(names)?;
        self.run().logged("eval", || {
            let mut evaluator = Evaluator::new(&self.0)?;
            take(evaluator.compare_with(other)?)?;
            evaluator.evaluate_all(&names, take)
        })
    }

    /// Scores `first`, and then each checkpoint that no one has scored in this way. It returns
    /// after RL's last step, or once nothing has come for `patience`.
    pub fn watch(
        &self,
        first: &[String],
        patience: Option<Duration>,
        take: impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<()> {
        let first =
            &first.iter().map(|name| self.run().resolve(name)).collect::<Result<Vec<_>>>()?;
        self.run().logged("eval", || Evaluator::new(&self.0)?.watch(first, patience, take))
    }

    /// Has a checkpoint, named as for `eval`, play each game of `eval.tasks` once. Running it again
    /// plays only those that are missing.
    pub fn play(&self, checkpoint: &str) -> Result<Vec<GameResult>> {
        let name = self.run().resolve(checkpoint)?;
        self.run().logged("play", || play_games(&self.0, &name))
    }

    /// Solves the tasks of `file` with that checkpoint, and keeps the file up to date. The config must
    /// be [`Config::for_submit`]. Running it again goes on.
    pub fn submit(
        &self,
        checkpoint: &str,
        file: &SubmissionFile,
        deadline: Deadline,
    ) -> Result<()> {
        let name = self.run().resolve(checkpoint)?;
        self.run().logged("submit", || submit(&self.0, &name, file, deadline))
    }

    /// Plays one episode as `[eval]` says to sample. Only a teacher's paid replies are stored.
    /// `hidden` holds the task's answers. `checkpoint` is named as for `eval`, and is by default the
    /// run's last stage that has an adapter.
    pub fn solve_task(
        &self,
        task: &EnvTask,
        hidden: Vec<PathBuf>,
        checkpoint: Option<&str>,
        listener: Listener,
    ) -> Result<Trajectory> {
        self.watch_task(task, hidden, checkpoint, (listener, None))
    }

    /// The same, with a watcher of a game's steps beside the listener.
    pub fn watch_task(
        &self,
        task: &EnvTask,
        hidden: Vec<PathBuf>,
        checkpoint: Option<&str>,
        (listener, watcher): (Listener, Option<Watcher>),
    ) -> Result<Trajectory> {
        let mut environments = Environments::load(self.0.puzzles(), [task])?;
        (environments.hidden, environments.watcher) = (hidden, watcher);
        solve(
            (task, checkpoint),
            listener,
            self.run(),
            self.0.workers(),
            self.0.teachers(),
            &environments,
        )
    }

    /// Writes `checkpoint`, by default the last stage's adapter, as `out`. That folder must be
    /// missing, empty, or an earlier export.
    pub fn export(&self, checkpoint: Option<&str>, out: &Path, kind: ExportKind) -> Result<()> {
        let checkpoint = checkpoint.map(|name| self.run().resolve(name)).transpose()?;
        export(self.run(), &self.0.model, checkpoint.as_deref(), out, kind)
    }

    fn run(&self) -> RunFolder<'_> {
        self.0.run_folder()
    }
}
