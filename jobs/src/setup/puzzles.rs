use arc_runfolder::Progress;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::puzzles::Catalog;
use arc_envs::EnvConfig;
use arc_envs::puzzles::{Harness, PuzzleRunner};
use arc_masking::ChatFormat;
use arc_rollout::{Budget, CancellationToken};
use arc_sandbox::{Contents, Isolation, Sandbox, SandboxSettings};
use arc_settings::Config;

/// The config's environment of puzzles, before its sandbox is started.
#[derive(Clone, Copy)]
pub struct Puzzles<'a> {
    pub budget: Budget,
    pub(crate) config: &'a Config,
    pub(crate) python: &'a Path,
    pub(crate) progress: &'a Progress,
    pub(crate) format: &'a ChatFormat,
    pub(crate) cancellation: &'a CancellationToken,
}

impl<'a> Puzzles<'a> {
    /// What decides an episode, beside the budget.
    pub fn settings(&self) -> (Harness, &'a SandboxSettings) {
        (self.config.harness, &self.config.sandbox)
    }

    /// The run folder and all the config's data and code are hidden from it, and `also` is.
    pub fn start_sandbox(&self, also: &[PathBuf]) -> Result<Sandbox> {
        let Config { run, sandbox, .. } = self.config;
        let stored = self.config.task_sources().filter(|entry| entry.generate.is_none());
        let mut hidden: Vec<PathBuf> =
            stored.flat_map(|entry| Catalog::paths(&entry.source)).collect();
        hidden.extend_from_slice(also);
        hidden.extend(self.config.sft_data().into_iter().map(|data| data.source));
        hidden.extend(self.config.all_envs().iter().flat_map(EnvConfig::code_files));
        hidden.push(run.dir.clone());
        if sandbox.isolation == Isolation::None {
            self.progress.warn(
                "isolation is off: the model's code can do all that you can, and read the answers",
            );
        }
        let mut contents = Contents::hiding(hidden);
        if self.config.all_envs().iter().any(EnvConfig::has_games) {
            // It holds the rules of our own games.
            contents.hidden_packages.push("arc_train");
        }
        Sandbox::start(&sandbox.clone().or_python(self.python.to_owned()), contents)
    }

    pub fn runner(&self, sandbox: &'a Sandbox) -> PuzzleRunner<'a> {
        let Self { config, budget, format, cancellation, .. } = *self;
        PuzzleRunner { harness: config.harness, budget, format, sandbox, halt: cancellation }
    }
}
