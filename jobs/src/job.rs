use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use arc_files::bad_input;
use arc_masking::ChatFormat;
use arc_model::{Decoder, ModelConfig, Runtime};
use arc_puzzles::{Catalog, Puzzle, Task};
use arc_rollout::{Budget, Environment};
use arc_sandbox::{Isolation, Sandbox};
use rayon::prelude::*;

use crate::config::{Config, TaskSource};
use crate::progress::Progress;

const DEFAULT_EPISODE_TOKENS: usize = 32_768;

/// A model's files on this machine.
#[derive(Clone, Debug)]
pub struct ModelFolder {
    /// The folder.
    pub path: PathBuf,
    /// Its commit on the hub, if it came from there.
    pub revision: Option<String>,
}

type Fetch = Box<dyn Fn(bool) -> Result<ModelFolder> + Sync>;

/// What a job needs from the program that runs it.
pub struct Host {
    /// Finds tasks.
    pub catalog: Catalog,
    /// The sandbox's interpreter, unless the config names one.
    pub python: PathBuf,
    /// Watches the job.
    pub progress: Progress,
    /// Finds the configured model, with its weights if the flag is set. A job asks for those only
    /// after it has checked its data, so that a mistake there costs no download.
    pub fetch: Fetch,
}

/// A config, with what all of its jobs need.
pub struct Job {
    pub(crate) config: Config,
    pub(crate) progress: Progress,
    pub(crate) catalog: Catalog,
    pub(crate) model: ModelFolder,
    pub(crate) shape: ModelConfig,
    pub(crate) format: ChatFormat,
    pub(crate) budget: Budget,
    python: PathBuf,
    fetch: Fetch,
}

impl Job {
    /// Reads the model's config and tokenizer.
    pub fn new(config: Config, host: Host) -> Result<Self> {
        let Host { catalog, python, progress, fetch } = host;
        config.validate()?;
        let model = fetch(false)?;
        let shape = ModelConfig::load(&model.path)?;
        let format = ChatFormat::load(&model.path)?;
        if format.vocabulary_size() > shape.vocabulary() {
            let (tokens, rows) = (format.vocabulary_size(), shape.vocabulary());
            let message =
                format!("{}: {tokens} tokens, but {rows} embeddings", model.path.display());
            return Err(bad_input(message, "use the tokenizer.json that belongs to the model"));
        }
        let budget = budget(&config, shape.positions())?;
        Ok(Self { config, progress, catalog, model, shape, format, budget, python, fetch })
    }

    pub(crate) fn runtime(&self) -> Runtime {
        Runtime::detect(self.config.model.dtype)
    }

    pub(crate) fn load_decoder(&self) -> Result<Decoder> {
        let folder = (self.fetch)(true)?.path;
        let runtime = self.runtime();
        let millions = self.shape.parameters() as f64 / 1e6;
        self.progress
            .note(format!("{}: {millions:.0}M parameters, {runtime}", self.config.model.name));
        Decoder::load(&folder, runtime)
    }

    /// Starts the sandbox, with the run folder and all the config's data hidden from it.
    pub(crate) fn start_sandbox(&self) -> Result<Sandbox> {
        let Config { run, distill, rl, eval, .. } = &self.config;
        let sources = distill.tasks.iter().chain(&rl.tasks).chain(&eval.tasks);
        let mut hidden: Vec<PathBuf> =
            sources.flat_map(|entry| Catalog::paths(&entry.source)).collect();
        if self.config.sandbox.isolation == Isolation::None {
            self.progress.warn(
                "isolation is off: the model's code can do all that you can, and read the answers",
            );
        }
        hidden.extend(self.config.sft_data().into_iter().chain([run.dir.clone()]));
        Sandbox::start(&self.config.sandbox.clone().or_python(self.python.clone()), &hidden)
    }

    pub(crate) fn environment<'a>(&'a self, sandbox: &'a Sandbox) -> Environment<'a> {
        Environment {
            harness: self.config.harness,
            budget: self.budget,
            format: &self.format,
            sandbox,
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
        return Err(bad_input(message, "lower it"));
    }
    let max_tokens = config.episode.max_tokens.unwrap_or(positions.min(DEFAULT_EPISODE_TOKENS));
    let answer_tokens = config.episode.answer_tokens.unwrap_or(max_tokens.div_ceil(8));
    if answer_tokens >= max_tokens {
        let message =
            format!("`episode.answer_tokens` leaves nothing of the episode's {max_tokens}");
        return Err(bad_input(message, "lower it, or raise `episode.max_tokens`"));
    }
    Ok(Budget { max_tokens, answer_tokens })
}
