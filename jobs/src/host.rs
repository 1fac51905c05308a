//! What a job is given by the program that runs it.

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::Catalog;
use arc_data::traces::Converter;
use arc_model::{Capture, NewBackbone};
use arc_runfolder::{Fetch, Progress, StartTracker};
use arc_trainer::ranks::Followers;

use crate::hardware::cards::Card;

/// Where this process computes.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    /// The number of GPUs that the process sees.
    pub gpus: usize,
    /// The index of the GPU that the process computes on, or `None` for the CPU.
    pub gpu: Option<usize>,
    /// The memory of that GPU, or of the machine.
    pub memory_bytes: u64,
}

impl Device {
    /// Refuses `gpus`, the config's list under `key`, if it names a GPU that the process does not see.
    pub fn check(&self, key: &str, gpus: &[usize]) -> Result<()> {
        let Some(missing) = gpus.iter().find(|gpu| **gpu >= self.gpus) else { return Ok(()) };
        let message = format!("`{key}` names GPU {missing}, and there are {}", self.gpus);
        Err(bad_input(message, format!("list this machine's, as in --set {key}=[0]")))
    }
}

/// The node that this process runs on, or the nodes that a plan is made for.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// The node's RAM, which its ranks share. With 0, nothing is offloaded unless the config says so.
    pub host_bytes: u64,
    /// The number of ranks on the node, if a launcher has given it.
    pub ranks: usize,
    /// What other programs have left of this process's GPU.
    pub free_gpu_bytes: fn() -> Option<u64>,

    /// For a plan made on another machine: the card, on which nothing can be measured.
    pub imagined: Option<Card>,
    /// The number of nodes that a plan is for.
    pub nodes: usize,
}

/// What a job needs from the program that runs it.
pub struct Host {
    /// Finds sets of puzzles by name.
    pub catalog: Catalog,
    /// Finds a model by its name and revision. It is asked for the weights only after a command has
    /// checked its data, so that a mistake there costs no download.
    pub fetch_model: fn(&str, Option<&str>) -> Fetch,
    /// The sandbox's interpreter, unless the config names one.
    pub python: PathBuf,
    pub progress: Progress,
    pub device: Device,
    pub machine: Machine,
    /// The most bytes that this process has had in use on its device.
    pub peak_memory: fn() -> Option<u64>,
    /// The other ranks, which rank 0 directs.
    pub followers: Followers,
    pub plugins: Plugins,
}

/// What only Python can do for a job. Each is started only if the config asks for it.
#[derive(Clone, Copy)]
pub struct Plugins {
    /// Registers the Triton kernels. If the flag is set, they are for Triton's interpreter.
    pub load_triton: fn(bool) -> Result<()>,
    /// Captures CUDA graphs, once the Triton kernels are registered.
    pub capture: Capture,
    /// Starts the transformers back end.
    pub transformers: NewBackbone,
    /// Loads the function that `sft.convert` names.
    pub converter: fn(&str) -> Result<Converter>,
    /// Starts logging to Weights & Biases.
    pub wandb: StartTracker,
}
