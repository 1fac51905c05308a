//! What a job is given by the program that runs it.

use arc_runfolder::Progress;
use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::Catalog;
use arc_data::traces::Converter;
use arc_model::{Capture, NewBackbone};
use arc_runfolder::StartTracker;
use arc_trainer::ranks::Followers;
use serde_json::Value;

use crate::hardware::Card;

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

/// The node that this process runs on, or the nodes that a plan is made for.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// Its memory, which its ranks share. With 0, nothing is offloaded unless the config says so.
    pub host_bytes: u64,
    /// The ranks on it, if a launcher has said.
    pub ranks: usize,
    /// What other programs have left of this process's GPU.
    pub free_gpu_bytes: fn() -> Option<u64>,

    /// For a plan made on another machine: the card, on which nothing can be measured.
    pub imagined: Option<Card>,
    /// How many such machines a plan is for.
    pub nodes: usize,
}

/// What a job needs from the program that runs it.
pub struct Host {
    pub catalog: Catalog,
    /// The sandbox's interpreter, unless the config names one.
    pub python: PathBuf,
    pub progress: Progress,
    pub device: Device,
    pub machine: Machine,
    /// The most memory that this process has had there.
    pub peak_memory: fn() -> Option<u64>,
    pub followers: Followers,
    pub plugins: Plugins,
}

/// A user's reward for an episode's record.
pub type Shaper = Box<dyn Fn(&Value) -> Result<f64> + Sync>;

/// What only Python can do for a job. Each is started only if the config asks for it.
#[derive(Clone, Copy)]
pub struct Plugins {
    pub shaper: fn(&str) -> Result<Shaper>,
    /// Registers the Triton kernels. If the flag is set, they are for Triton's interpreter.
    pub load_triton: fn(bool) -> Result<()>,
    /// Captures CUDA graphs, once the Triton kernels are registered.
    pub capture: Capture,
    /// Starts the transformers back end.
    pub transformers: NewBackbone,
    /// Loads the function that `sft.convert` names.
    pub converter: fn(&str) -> Result<Converter>,
    pub wandb: StartTracker,
}
