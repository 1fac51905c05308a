//! What a job is given by the program that runs it.

use arc_runfolder::Progress;
use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::Catalog;
use arc_data::traces::Converter;
use arc_model::{Capture, NewBackbone};
use arc_runfolder::{Fetch, StartTracker};
use arc_trainer::ranks::Followers;
use serde_json::Value;

use crate::setup::cards::Card;

/// Where this process computes.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    /// How many GPUs it sees.
    pub gpus: usize,
    /// Its own among them, or `None` for the CPU.
    pub gpu: Option<usize>,
    /// The memory of that GPU, or of the machine.
    pub memory_bytes: u64,
}

impl Device {
    /// Refuses a list of the config's that names a GPU which is not there.
    pub fn check(&self, key: &str, gpus: &[usize]) -> Result<()> {
        let Some(missing) = gpus.iter().find(|gpu| **gpu >= self.gpus) else { return Ok(()) };
        let message = format!("`{key}` names GPU {missing}, and there are {}", self.gpus);
        Err(bad_input(message, format!("list this machine's, as in --set {key}=[0]")))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// Its memory, which its ranks share. With 0, nothing is offloaded unless the config says so.
    pub host_bytes: u64,
    /// The ranks on it, if a launcher has said.
    pub ranks: usize,
    /// What other programs have left of this process's GPU.
    pub free_gpu_bytes: fn() -> Option<u64>,
    /// Registers the Triton kernels, for Triton's interpreter if the flag is set.
    pub load_triton: fn(bool) -> Result<()>,
    /// Captures CUDA graphs, once the Triton kernels are registered.
    pub capture: Option<Capture>,
    /// Starts the transformers back end.
    pub transformers: NewBackbone,
    /// For a plan made on another machine: the card, on which nothing can be measured.
    pub imagined: Option<Card>,
    /// How many such machines a plan is for.
    pub nodes: usize,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            host_bytes: 0,
            ranks: 1,
            free_gpu_bytes: || None,
            load_triton: |_| anyhow::bail!("this program has no Python"),
            capture: None,
            transformers: || anyhow::bail!("this program has no Python to run transformers in"),
            imagined: None,
            nodes: 1,
        }
    }
}

/// What a job needs from the program that runs it.
pub struct Host {
    pub catalog: Catalog,
    /// The sandbox's interpreter, unless the config names one.
    pub python: PathBuf,
    pub progress: Progress,
    /// Finds the configured model, with its weights if the flag is set. A job asks for those only
    /// after it has checked its data, so that a mistake there costs no download.
    pub fetch: Fetch,
    pub device: Device,
    /// The most memory that this process has had there.
    pub peak_memory: fn() -> Option<u64>,
    pub followers: Followers,
    pub plugins: Plugins,
}

/// A user's reward for an episode's record.
pub type Shaper = Box<dyn Fn(&Value) -> Result<f64> + Sync>;

/// The user's own code and services. Each is started only if the config asks for it.
#[derive(Clone, Copy)]
pub struct Plugins {
    pub shaper: fn(&str) -> Result<Shaper>,
    pub converter: fn(&str) -> Result<Converter>,
    pub wandb: StartTracker,
}
