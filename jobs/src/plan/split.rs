//! Chooses how many of a node's GPUs train, when the others run RL's servers.

use super::costs::DeviceSpeed;
use super::episodes::{DEFAULT_SPREAD, EpisodeModel};
use super::placement::Placement;
use super::rl_setup::RlSetup;
use crate::hardware::{Hardware, cards};
use crate::job::Job;

/// The share of the budget that a prompt is taken to have.
const PROMPT_SHARE: f64 = 1.0 / 16.0;

/// The number of trainers with which RL on `gpus` GPUs is quickest, among those that fit in memory.
/// `gpus` must be more than a server takes.
///
/// The choice reads no task and times no device, so that `plan` and `rl` always agree on it. Only
/// the ratio of a GPU's two speeds matters here, and an H100's stands for all.
pub fn quickest_trainers(job: &Job, gpus: usize) -> usize {
    let hardware = Hardware::of(job);
    let max_tokens = job.budget.max_tokens;
    let prompt = (PROMPT_SHARE * max_tokens as f64) as usize;
    let episodes = EpisodeModel::new(vec![prompt], max_tokens, None, DEFAULT_SPREAD);

    let gpus_each = job.config.servers.gpus_each;
    let mut splits = Vec::new();
    for servers in (gpus_each..gpus).step_by(gpus_each) {
        let trainers = gpus - servers;
        let placement = Placement { all: gpus, sft: gpus, rl: trainers, servers, eval: gpus };
        let setup = RlSetup::new(hardware, placement, DeviceSpeed::of_card(cards::H100), &episodes);
        let overflows = hardware.rl_peak(trainers).advice.is_some();
        splits.push(Split { trainers, overflows, seconds: setup.step_time().seconds });
    }

    let by_merit =
        |a: &Split, b: &Split| a.overflows.cmp(&b.overflows).then(a.seconds.total_cmp(&b.seconds));
    splits.into_iter().min_by(by_merit).map_or(1, |split| split.trainers)
}

struct Split {
    trainers: usize,
    /// Whether an update would not fit the trainers' memory.
    overflows: bool,
    /// The time of a step.
    seconds: f64,
}
