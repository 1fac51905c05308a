//! The hardware that `plan` plans for: this machine, or one that the user names.

use anyhow::Result;
use arc_jobs::{Card, Device, Job, Machine, WorkKind, divide_node, quickest_trainers};
use arc_model::{KernelChoice, Quantization};
use arc_runfolder::Progress;
use arc_settings::Config;
use arc_trainer::ranks::Followers;
use clap::Args;

use super::parsers::within;
use crate::python::{devices, host};
use crate::{progress, terminal};

#[derive(Args)]
pub(super) struct PlannedHardware {
    /// Plan for this kind of GPU instead of this machine: h100, h200, a100, l4, or a memory size in
    /// GiB, for which an H100's speed is assumed
    #[arg(long, value_name = "CARD")]
    gpu: Option<Card>,
    /// The number of GPUs in each node [default: as many as `[devices]` lists, or 1]
    #[arg(long, value_name = "N", requires = "gpu", value_parser = within(1, 1024))]
    gpus: Option<usize>,
    /// The number of nodes. A plan for several nodes uses all their GPUs, as scripts/slurm.sbatch does
    /// [default: 1]
    #[arg(long, value_name = "N", requires = "gpu", value_parser = within(1, 1024))]
    nodes: Option<usize>,
}

impl PlannedHardware {
    pub(super) fn job(&self, mut config: Config) -> Result<Job> {
        let Some(card) = self.gpu else {
            let device = devices::claim_spare(&config)?;
            return divided_job(config, device, devices::this_machine());
        };

        let gpus = self.gpus.unwrap_or_else(|| gpus_needed(&config));
        let device = Device { gpus, gpu: Some(0), memory_bytes: card.memory_bytes };
        let machine = Machine {
            imagined: Some(card),
            host_bytes: u64::MAX,
            nodes: self.nodes.unwrap_or(1),
            ranks: 1,
            free_gpu_bytes: || None,
        };
        if machine.nodes == 1 {
            self.check_gpu_lists(&config, device)?;
        }

        if config.model.quantization == Quantization::Fp8 && !card.has_fp8_products {
            let name = card.name;
            terminal::warn(&format!(
                "an {name} has no FP8 products, so slower operations will run"
            ));
            // The fallback is the plain operations, so the plan must count their memory.
            config.model.kernels = KernelChoice::Plain;
        }

        divided_job(config, device, machine)
    }

    /// Refuses the lists in `[devices]` that the stages would refuse on such a node. With `--gpus`, it
    /// also warns of each stage that would leave all GPUs but one idle.
    fn check_gpu_lists(&self, config: &Config, device: Device) -> Result<()> {
        let gpus = device.gpus;
        let has_named_several =
            self.gpus.is_some() && gpus > 1 && !config.left_to_plan.training_gpus;

        for (key, listed) in config.devices.lists() {
            device.check(key, listed)?;
            if has_named_several && listed.is_empty() && key != "devices.servers" {
                let warning = format!("`{key}` lists no GPUs, so that stage uses 1 of the {gpus}");
                terminal::warn(&warning);
            }
        }
        Ok(())
    }
}

/// A job whose config has the GPUs that each stage would take on one such node.
fn divided_job(config: Config, device: Device, machine: Machine) -> Result<Job> {
    let job_with = |config, progress| {
        host::job_on_machine(config, device, machine, Followers::default(), progress)?
            .with_teacher()
    };
    let choose_trainers = |config: &Config, gpus| {
        Ok(quickest_trainers(&job_with(config.clone(), Progress::new(drop))?, gpus))
    };

    let works: &[_] =
        if machine.nodes == 1 { &[WorkKind::Sft, WorkKind::Rl, WorkKind::Eval] } else { &[] };
    let division = divide_node(config, works, device.gpus, choose_trainers)?;
    division.notes.iter().for_each(|note| terminal::note(note));

    let progress = progress::on_stderr(&division.config.run.dir);
    job_with(division.config, progress)
}

/// The fewest GPUs with which a node has every index that `[devices]` lists.
fn gpus_needed(config: &Config) -> usize {
    let highest_index = config.devices.lists().into_iter().flat_map(|(_, gpus)| gpus).max();
    highest_index.map_or(1, |index| index + 1)
}
