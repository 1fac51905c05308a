//! Which episodes a step plays, whoever samples them, and their rewards.

use anyhow::Result;
use arc_files::bad_input;
use arc_masking::Tokens;
use arc_rollout::{EnvBuilder, EpisodeLoop, EpisodeSpec, Trajectory, episode_seed};
use arc_settings::{RlSettings, Unfinished};
use arc_setup::{Progress, Shaper, Take};

use super::curriculum::Curriculum;
use super::groups::{Group, Groups, Rewarded, record_of};
use super::mixture::Mixture;

#[derive(Clone, Copy)]
pub(super) struct GroupSampler<'a> {
    pub(super) settings: &'a RlSettings,
    pub(super) episodes: EpisodeLoop<'a>,
    pub(super) tasks: &'a [Box<dyn EnvBuilder + 'a>],
    pub(super) mixture: Option<&'a Mixture>,
    pub(super) probe_prompt: &'a Tokens,
    pub(super) progress: &'a Progress,
    pub(super) seed: u64,
    pub(super) shaper: Option<&'a Shaper>,
}

impl<'a> GroupSampler<'a> {
    /// Has `play` play groups until enough are mixed, or the refills are used up.
    pub(super) fn sample(
        &self,
        step: u64,
        curriculum: &Curriculum,
        mut play: impl FnMut(&[EpisodeSpec], Take) -> Result<()>,
    ) -> Result<Groups> {
        let Self { settings, tasks, seed, .. } = *self;
        let ids = tasks.iter().map(|task| task.id());
        let mut order = curriculum.order(ids, settings.prefer_mixed, [seed, step]);
        if let Some(mixture) = self.mixture {
            order = mixture.draw(&order, settings.groups * (settings.refills + 1), [seed, step]);
        }
        let mut draws = (0..).zip(order.into_iter().map(|index| &*tasks[index]).cycle());
        let mut groups = Groups::default();
        for _ in 0..=settings.refills {
            let missing = settings.groups - groups.mixed().count();
            if missing == 0 {
                break;
            }
            let augment = |(draw, task): (u64, &'a dyn EnvBuilder)| {
                let group_seed = episode_seed(task.id(), &[seed, step, draw]);
                let augmented = settings.augment.then(|| task.augmented(group_seed)).flatten();
                (draw, group_seed, task, augmented)
            };
            let drawn: Vec<_> = draws.by_ref().take(missing).map(augment).collect();
            let mut specs = Vec::new();
            for (draw, _, task, augmented) in &drawn {
                let spec = |i| {
                    let mut spec = EpisodeSpec::new(
                        augmented.as_deref().unwrap_or(*task),
                        &[seed, step, *draw, i],
                    );
                    spec.start.step = step - 1;
                    spec
                };
                specs.extend((0..settings.group_size as u64).map(spec));
            }
            let mut episodes = vec![None; specs.len()];
            play(&specs, &mut |index, episode| {
                episodes[index] = episode;
                if episodes[index].take_if(|episode| episode.outcome.reward.is_none()).is_some() {
                    let id = specs[index].task.id();
                    self.progress.warn(format!("an episode of {id} is left out: with what `reset` adds, its prompt leaves no room for an answer"));
                }
                Ok(())
            })?;
            // An episode that we failed to play has no reward, and takes no part in its group.
            groups.failed += episodes.iter().filter(|episode| episode.is_none()).count();
            for (index, group) in episodes.chunks_mut(settings.group_size).enumerate() {
                let played = group.iter_mut().filter_map(Option::take);
                let (task, seed) = (specs[index * settings.group_size].task, drawn[index].1);
                groups.all.push(self.reward(task, played, seed)?);
            }
        }
        Ok(groups)
    }

    fn reward(
        &self,
        task: &dyn EnvBuilder,
        played: impl Iterator<Item = Trajectory>,
        seed: u64,
    ) -> Result<Group> {
        let task_id = task.id().to_owned();
        let mut group = Group { task_id, task: task.to_json(), seed, episodes: Vec::new() };
        for episode in played {
            let reward = episode.outcome.reward.unwrap_or_default();
            let value =
                self.shaper.map_or(Ok(0.0), |shaper| shaper(&record_of(&group.task, &episode)))?;
            if !(0.0..=1.0).contains(&value) {
                let message = format!("`rl.shaping.function` returned {value} for {}", task.id());
                return Err(bad_input(message, "it must return a number from 0 to 1"));
            }
            let shaping = value * self.settings.shaping.weight / task.answers() as f64;
            let is_masked =
                self.settings.unfinished == Unfinished::Mask && episode.ending.is_unfinished();
            group.episodes.push(Rewarded { episode, reward, shaping, is_masked, advantage: None });
        }
        Ok(group)
    }
}
