//! How many GPUs each kind of work has.

use arc_rollout::servers::ServerApi;

use crate::hardware::Hardware;

/// Counts of GPUs, on all nodes together. A machine without GPUs counts as one.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub(crate) sft: usize,
    pub(crate) rl: usize,
    /// Those of the servers that we start.
    pub(crate) servers: usize,
    pub(crate) eval: usize,
}

impl Hardware<'_> {
    /// One node follows `[devices]`. Several are divided as `scripts/slurm.sbatch` divides them.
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
        let all = self.device.gpus * self.machine.nodes;
        let starts_servers = servers.api != ServerApi::None && servers.urls.is_empty();
        let rl = if starts_servers { self.device.gpus } else { all };
        Placement { sft: all, rl, servers: all - rl, eval: all }
    }
}
