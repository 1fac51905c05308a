//! Divides a node's GPUs for a config that lists none.
//!
//! The result is the config with the lists of `[devices]` filled in. A training stage records those
//! lists like any others, and takes them up again when it resumes.

use anyhow::Result;
use arc_rollout::servers::ServerSettings;
use arc_runfolder::Adoption;
use arc_settings::{Config, SamplerChoice};

/// The kind of work, which decides the list in `[devices]` that a job uses.
#[derive(Clone, Copy, PartialEq)]
pub enum WorkKind {
    Sft,
    Rl,
    Eval,
    /// An evaluation beside a run that is training.
    Watch,
    /// Sampling servers with no trainer on their node.
    Serve,
}

/// Fills in the lists that each of `works` needs on a node with `gpus` GPUs.
///
/// If RL starts servers, `choose_trainers` is asked how many of the GPUs that it is told of should
/// train.
pub fn divide_node(
    config: Config,
    works: &[WorkKind],
    gpus: usize,
    choose_trainers: impl Fn(&Config, usize) -> Result<usize>,
) -> Result<Adoption> {
    if gpus == 0 || !config.left_to_plan.training_gpus {
        return Ok(Adoption::new(config));
    }
    let mut division = Adoption::new(config).for_division(gpus);

    // A list of `eval` keeps its GPUs free, unless that would leave none to train on.
    let for_training =
        gpus_except(gpus, &division.config.devices.eval).unwrap_or(Vec::from_iter(0..gpus));
    for work in works {
        let Config { devices, servers, left_to_plan, .. } = &mut division.config;
        match work {
            WorkKind::Sft if devices.sft.is_empty() => devices.sft.clone_from(&for_training),
            WorkKind::Rl if devices.rl.is_empty() => {
                divide_for_rl(&mut division, &for_training, &choose_trainers)?;
            }
            WorkKind::Eval if devices.eval.is_empty() && left_to_plan.eval_gpus => {
                devices.eval = Vec::from_iter(0..gpus);
            }
            WorkKind::Serve if devices.servers.is_empty() => {
                devices.servers = Vec::from_iter(0..gpus - gpus % servers.gpus_each);
            }
            _ => {}
        }
    }
    Ok(division)
}

fn divide_for_rl(
    Adoption { config, notes }: &mut Adoption,
    gpus: &[usize],
    choose_trainers: impl Fn(&Config, usize) -> Result<usize>,
) -> Result<()> {
    let starts_servers = config.servers.are_launched();
    let has_room_for_servers = gpus.len() > config.servers.gpus_each;

    let mut trainer_count = gpus.len();
    if starts_servers && has_room_for_servers {
        trainer_count = choose_trainers(config, gpus.len())?;
    } else if starts_servers {
        config.sampler.staleness = config.servers.staleness;
        config.servers = ServerSettings::default();
        config.eval.sampler = SamplerChoice::Builtin;
        let note = "there are too few GPUs for a server and a trainer, so the built-in sampler takes \
                    turns with the trainer";
        notes.push(note.to_owned());
    }

    let (trainers, servers) = gpus.split_at(trainer_count);
    config.devices.rl = trainers.to_vec();
    config.devices.servers = servers.to_vec();
    if !servers.is_empty() {
        notes.push(format!("GPUs {trainers:?} train, and GPUs {servers:?} run the servers"));
    }
    Ok(())
}

/// The node's GPUs that are not `taken`. `None` if there are none.
fn gpus_except(gpus: usize, taken: &[usize]) -> Option<Vec<usize>> {
    let free: Vec<usize> = (0..gpus).filter(|gpu| !taken.contains(gpu)).collect();
    (!free.is_empty()).then_some(free)
}
