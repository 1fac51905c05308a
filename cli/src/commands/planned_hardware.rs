//! The hardware that `plan` plans for: this machine, or one that the user names.

use anyhow::Result;
use arc_jobs::Job;
use arc_jobs::{Card, Device, Machine};
use arc_model::{KernelChoice, Quantization};
use arc_settings::Config;
use arc_trainer::ranks::Followers;
use clap::Args;

use super::options::{job_on, within};
use crate::python::host;
use crate::{progress, terminal};

#[derive(Args)]
pub(super) struct PlannedHardware {
    /// Plan for these GPUs and not for this machine: h100, h200, a100, l4, or a size in GiB with an H100's speed
    #[arg(long, value_name = "CARD")]
    gpu: Option<Card>,
    /// How many of them a node has [default: as many as `[devices]` needs]
    #[arg(long, value_name = "N", requires = "gpu", value_parser = within(1, 1024))]
    gpus: Option<usize>,
    /// How many nodes there are. Several use all their GPUs, as under scripts/slurm.sbatch [default: 1]
    #[arg(long, value_name = "N", requires = "gpu", value_parser = within(1, 1024))]
    nodes: Option<usize>,
}

impl PlannedHardware {
    pub(super) fn job(&self, mut config: Config) -> Result<Job> {
        let Some(card) = self.gpu else {
            let device = host::claim_spare_device(&config)?;
            return job_on(config, device);
        };
        let listed = config.devices.lists().into_iter().flat_map(|(_, gpus)| gpus);
        let gpus = self.gpus.unwrap_or_else(|| listed.max().map_or(1, |last| last + 1));
        let device = Device { gpus, gpu: Some(0), memory_bytes: card.memory_bytes };

        let machine = Machine {
            imagined: Some(card),
            host_bytes: u64::MAX,
            nodes: self.nodes.unwrap_or(1),
            ranks: 1,
            free_gpu_bytes: || None,
        };
        if machine.nodes == 1 {
            check_lists(&config, device, self.gpus.is_some())?;
        }

        if config.model.quantization == Quantization::Fp8 && !card.has_fp8_products {
            let name = card.name;
            terminal::warn(&format!("an {name} has no FP8 products, so a slower twin will run"));
            // The twin needs the memory of the plain operators.
            config.model.kernels = KernelChoice::Plain;
        }
        let progress = progress::on_stderr(&config.run.dir);
        host::job_on_machine(config, device, machine, Followers::default(), progress)
    }
}

/// Refuses the lists that the stages would refuse on such a node. If the user `has_counted` its
/// GPUs, it also says which stages would leave all but one idle.
fn check_lists(config: &Config, device: Device, has_counted: bool) -> Result<()> {
    for (key, listed) in config.devices.lists() {
        device.check(key, listed)?;
        if has_counted && device.gpus > 1 && listed.is_empty() && key != "devices.servers" {
            let gpus = device.gpus;
            terminal::warn(&format!("`{key}` lists no GPUs, so that stage uses 1 of the {gpus}"));
        }
    }
    Ok(())
}
