use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use arc_files::bad_input;
use arc_masking::ChatFormat;
use arc_model::{Decoder, ModelConfig};
use arc_puzzles::{Catalog, Puzzle, Task};
use arc_ranks::{Collective, Followers, WorkerGroup};
use arc_rollout::{Budget, CancellationToken, Environment};
use arc_sandbox::{Isolation, Sandbox};
use arc_trainer::Passes;
use rayon::prelude::*;

use arc_settings::{Config, TaskSource};
use crate::hardware::Machine;
use crate::host::{Device, Fetch, Host, ModelFolder, Plugins};
use crate::progress::Progress;

const DEFAULT_EPISODE_TOKENS: usize = 32_768;

/// A config, with what all of its jobs need.
pub struct Job {
    pub(crate) config: Config,
    pub(crate) progress: Progress,
    pub(crate) catalog: Catalog,
    pub(crate) model: ModelFolder,
    pub(crate) shape: ModelConfig,
    pub(crate) format: ChatFormat,
    pub(crate) budget: Budget,
    pub(crate) device: Device,
    pub(crate) machine: Machine,
    pub(crate) peak_memory: fn() -> Option<u64>,
    pub(crate) followers: Followers,
    pub(crate) plugins: Plugins,
    pub(crate) cancellation: CancellationToken,
    python: PathBuf,
    fetch: Fetch,
}

impl Job {
    /// Reads the model's config and tokenizer.
    pub fn new(config: Config, host: Host) -> Result<Self> {
        let Host { catalog, python, progress, fetch, device, peak_memory, followers, plugins } =
            host;
        config.validate()?;
        let model = fetch(false)?;
        let shape =
            ModelConfig::load(&model.path)?.varied(config.model.quantization, config.model.yarn);
        let format = ChatFormat::load(&model.path)?;
        if format.vocabulary_size() > shape.vocabulary() {
            let (tokens, rows) = (format.vocabulary_size(), shape.vocabulary());
            let message =
                format!("{}: {tokens} tokens, but {rows} embeddings", model.path.display());
            return Err(bad_input(message, "use the tokenizer.json that belongs to the model"));
        }
        let budget = budget(&config, shape.positions())?;
        let cancellation = CancellationToken::default();
        Ok(Self {
            config,
            progress,
            catalog,
            model,
            shape,
            format,
            budget,
            device,
            machine: Machine::default(),
            peak_memory,
            followers,
            plugins,
            cancellation,
            python,
            fetch,
        })
    }

    /// Works for rank 0, whatever its job is, until that ends.
    pub fn follow(&self, collective: &dyn Collective) -> Result<()> {
        let load = || {
            let decoder = self.load_own_decoder()?;
            self.catch_signals().map(|()| decoder)
        };
        arc_ranks::follow(collective, self.config.trainer, load, || {
            self.cancellation.signal().unwrap_or(0)
        })
    }

    /// Downloads the weights if they are not here yet.
    pub(crate) fn weights_folder(&self) -> Result<PathBuf> {
        Ok((self.fetch)(true)?.path)
    }

    /// Loads the model on every rank.
    pub(crate) fn load_decoder(&self) -> Result<Decoder> {
        self.weights_folder()?;
        let (name, millions) = (&self.config.model.name, self.shape.parameters() as f64 / 1e6);
        let others = match self.followers.ranks() {
            1 => String::new(),
            ranks => format!(", as the first of {ranks} ranks"),
        };
        self.progress
            .note(format!("{name}: {millions:.0}M parameters, {}{others}", self.runtime()));
        self.followers.load(|| self.load_own_decoder())
    }

    fn load_own_decoder(&self) -> Result<Decoder> {
        Decoder::load_as(&self.weights_folder()?, self.shape.clone(), self.start_runtime()?)
    }

    pub(crate) fn workers<'a>(&'a self, decoder: &'a Decoder) -> WorkerGroup<'a> {
        WorkerGroup {
            passes: Passes { decoder, settings: self.config.trainer },
            followers: &self.followers,
        }
    }

    /// Starts the sandbox, with the run folder and all the config's data hidden from it.
    pub(crate) fn start_sandbox(&self) -> Result<Sandbox> {
        self.start_sandbox_hiding(Vec::new())
    }

    pub(crate) fn start_sandbox_hiding(&self, also: Vec<PathBuf>) -> Result<Sandbox> {
        let Config { run, distill, rl, eval, .. } = &self.config;
        let sources = distill.tasks.iter().chain(&rl.tasks).chain(&eval.tasks);
        let stored = sources.filter(|entry| entry.generate.is_none());
        let mut hidden: Vec<PathBuf> =
            stored.flat_map(|entry| Catalog::paths(&entry.source)).chain(also).collect();
        if self.config.sandbox.isolation == Isolation::None {
            self.progress.warn(
                "isolation is off: the model's code can do all that you can, and read the answers",
            );
        }
        hidden.extend(
            self.config.sft_data().into_iter().map(|data| data.source).chain([run.dir.clone()]),
        );
        Sandbox::start(&self.config.sandbox.clone().or_python(self.python.clone()), &hidden)
    }

    pub(crate) fn environment<'a>(&'a self, sandbox: &'a Sandbox) -> Environment<'a> {
        Environment {
            harness: self.config.harness,
            budget: self.budget,
            format: &self.format,
            sandbox,
            halt: &self.cancellation,
        }
    }

    /// The length of each puzzle's prompt.
    pub(crate) fn prompt_lengths(&self, puzzles: Vec<&Puzzle>) -> Result<Vec<usize>> {
        let length = |puzzle| Ok(self.config.harness.opening(puzzle, &self.format)?.tokens.len());
        puzzles.into_par_iter().map(length).collect()
    }

    /// The tasks of several sources as one set. A task that two of them hold counts once.
    pub(crate) fn load_tasks(&self, sources: &[TaskSource]) -> Result<Vec<Task>> {
        let mut tasks: Vec<Task> = Vec::new();
        let mut places = HashMap::new();
        for source in sources {
            let mut repeats = 0;
            for mut task in source.load(&self.catalog)? {
                if let Some(&place) = places.get(&task.id) {
                    if tasks[place] == task {
                        repeats += 1;
                        continue;
                    }
                    // ARC-AGI-2 has edited versions of ARC-AGI-1's tasks under the same ids.
                    task.id = format!("{}:{}", source.label(), task.id);
                }
                places.insert(task.id.clone(), tasks.len());
                tasks.push(task);
            }
            if repeats > 0 {
                self.progress
                    .note(format!("{repeats} tasks of {} are listed already", source.label()));
            }
        }
        Ok(tasks)
    }
}

fn budget(config: &Config, positions: usize) -> Result<Budget> {
    let limits = [
        ("episode.max_tokens", config.episode.max_tokens),
        ("sft.max_tokens", config.sft.max_tokens),
    ];
    if let Some((key, _)) = limits.iter().find(|(_, limit)| limit.is_some_and(|n| n > positions)) {
        let message = format!("`{key}` is more than the model's {positions} positions");
        return Err(bad_input(message, "lower it, or stretch them with `model.yarn`"));
    }
    let max_tokens = config.episode.max_tokens.unwrap_or(positions.min(DEFAULT_EPISODE_TOKENS));
    let answer_tokens = config.episode.answer_tokens.unwrap_or(max_tokens.div_ceil(8));
    if answer_tokens >= max_tokens {
        let message =
            format!("`episode.answer_tokens` leaves nothing of the episode's {max_tokens}");
        return Err(bad_input(message, "lower it, or raise `episode.max_tokens`"));
    }
    Ok(Budget { max_tokens, answer_tokens, max_calls: config.episode.max_calls })
}
