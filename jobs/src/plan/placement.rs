//! How many GPUs each kind of work has.

use arc_rollout::servers::ServerApi;

use crate::hardware::Hardware;

/// Counts of GPUs, on all nodes together. A machine without GPUs counts as one.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub(crate) sft: usize,
    pub(crate) rl: usize,
    /// The GPUs of the inference servers that RL starts itself.
    pub(crate) servers: usize,
    pub(crate) eval: usize,
}

impl Hardware<'_> {
    /// A single node follows `[devices]`. Several nodes are divided as in `scripts/slurm.sbatch`.
    pub(crate) fn placement(&self) -> Placement {
        if self.machine.nodes > 1 {
            return self.on_several_nodes();
        }

        let devices = &self.config.devices;
        let count = |gpus: &[usize]| if self.device.gpu.is_some() { gpus.len().max(1) } else { 1 };
        Placement {
            sft: count(&devices.sft),
            rl: count(&devices.rl),
            servers: count(&devices.servers),
            eval: count(&devices.eval),
        }
    }

    /// Each stage has every GPU, unless RL starts servers: the first node then trains, and the
    /// others serve.
    fn on_several_nodes(&self) -> Placement {
        let servers = &self.config.servers;
        let all_gpus = self.device.gpus * self.machine.nodes;
        let starts_servers = servers.api != ServerApi::None && servers.urls.is_empty();
        let rl = if starts_servers { self.device.gpus } else { all_gpus };
        Placement { sft: all_gpus, rl, servers: all_gpus - rl, eval: all_gpus }
    }
}
