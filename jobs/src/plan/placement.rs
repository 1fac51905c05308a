//! How many GPUs each kind of work has.

use arc_rollout::servers::ServerApi;
use serde::Serialize;

use crate::hardware::Hardware;

/// Counts of GPUs, on all nodes together. A machine without GPUs counts as one.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Placement {
    pub all: usize,
    pub sft: usize,
    pub rl: usize,
    /// The GPUs of RL's inference servers. 0 if the GPUs of `rl` sample and train in turn.
    pub servers: usize,
    pub eval: usize,
}

impl Hardware<'_> {
    /// A single node follows `[devices]`. Several nodes are divided as in `scripts/slurm.sbatch`.
    pub(crate) fn placement(&self) -> Placement {
        let mut placement =
            if self.machine.nodes > 1 { self.on_several_nodes() } else { self.on_one_node() };

        let servers = &self.config.servers;
        if servers.api == ServerApi::None {
            placement.servers = 0;
        } else if !servers.urls.is_empty() {
            placement.servers = servers.urls.len() * servers.gpus_each;
        }
        placement
    }

    fn on_one_node(&self) -> Placement {
        let devices = &self.config.devices;
        let count = |gpus: &[usize]| if self.device.gpu.is_some() { gpus.len().max(1) } else { 1 };
        Placement {
            all: self.device.gpus.max(1),
            sft: count(&devices.sft),
            rl: count(&devices.rl),
            servers: count(&devices.servers),
            eval: count(&devices.eval),
        }
    }

    /// Each stage has every GPU, unless RL starts servers: the first node then trains, and the
    /// others serve.
    fn on_several_nodes(&self) -> Placement {
        let all = self.device.gpus * self.machine.nodes;
        let rl = if self.config.servers.are_launched() { self.device.gpus } else { all };
        Placement { all, sft: all, rl, servers: all - rl, eval: all }
    }
}
