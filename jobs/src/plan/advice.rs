//! Finds changes of the config that would make a stage quicker, by estimating the stage with each.

use arc_model::CacheDtype;
use arc_rollout::servers::ServerApi;
use arc_settings::Config;

use super::hours::{Estimator, StageHours};
use super::placement::Placement;
use crate::hardware::Hardware;

/// A change is suggested only if it saves at least this share of the stage's time.
const MIN_SAVING: f64 = 0.1;
/// The staleness that is suggested, which is that of the presets.
const SUGGESTED_STALENESS: u64 = 3;

/// The config and the GPUs of a plan, with one change.
struct Variant {
    /// The change, as the start of a sentence.
    change: String,
    config: Config,
    gpus: Placement,
}

impl Estimator<'_> {
    /// The estimate of SFT, with its advice.
    pub(super) fn advised_sft(&self) -> StageHours {
        let Placement { all, sft: ranks, .. } = self.gpus;
        let batch_size = self.hardware.config.sft.batch_size;
        let mut variants = vec![
            self.variant(format!("training on all {all} GPUs"), |_, gpus| gpus.sft = all),
            self.variant(format!("`sft.balance_ranks = {ranks}`"), |config, _| {
                config.sft.balance_ranks = Some(ranks);
            }),
        ];
        // With a fixed number of steps, a larger batch is more work and not the same work.
        if batch_size < 2 * ranks && self.hardware.config.sft.steps.is_none() {
            let change =
                format!("`sft.batch_size = {}` with `sft.balance_ranks = {ranks}`", 2 * ranks);
            variants.push(self.variant(change, |config, _| {
                config.sft.batch_size = 2 * ranks;
                config.sft.balance_ranks = Some(ranks);
            }));
        }
        self.advised(&variants, |estimator| estimator.sft())
    }

    /// The estimate of RL, with its advice.
    pub(super) fn advised_rl(&self) -> StageHours {
        let Hardware { config, shape, .. } = self.hardware;
        let all = self.gpus.all;
        let has_servers = self.gpus.servers > 0;
        let section = if has_servers { "servers" } else { "sampler" };
        let mut variants = Vec::new();

        let staleness = SUGGESTED_STALENESS.max(2 * config.staleness() + 1).min(16);
        variants.push(self.variant(format!("`{section}.staleness = {staleness}`"), |config, _| {
            config.servers.staleness = staleness;
            config.sampler.staleness = staleness;
        }));

        let slots = 4 * self.rl_setup().sampling.capacity.slots;
        let slots_key = if has_servers { "servers.episodes_each" } else { "sampler.max_episodes" };
        variants.push(self.variant(format!("`{slots_key} = {slots}`"), |config, _| {
            config.servers.episodes_each = Some(slots);
            config.sampler.max_episodes = slots;
        }));

        if has_servers || shape.is_native() {
            variants.push(self.variant(
                r#"`sampler.cache_dtype = "fp8"`"#.to_owned(),
                |config, _| {
                    config.sampler.cache_dtype = CacheDtype::Fp8;
                },
            ));
        }
        if shape.is_native() && config.servers.urls.is_empty() {
            let how = if has_servers {
                "without `[servers]` and `[devices]`"
            } else {
                "without `[devices]`"
            };
            let change = format!("sampling and training in turn on all {all} GPUs, {how},");
            variants.push(self.variant(change, |config, gpus| {
                config.sampler.staleness = config.staleness();
                config.servers.api = ServerApi::None;
                gpus.rl = all;
                gpus.servers = 0;
            }));
        }
        self.advised(&variants, |estimator| estimator.rl())
    }

    fn variant(&self, change: String, apply: impl FnOnce(&mut Config, &mut Placement)) -> Variant {
        let mut variant = Variant { change, config: self.hardware.config.clone(), gpus: self.gpus };
        apply(&mut variant.config, &mut variant.gpus);
        variant
    }

    fn advised(&self, variants: &[Variant], estimate: fn(&Estimator) -> StageHours) -> StageHours {
        let mut stage = estimate(self);
        // The model of time is that of a GPU.
        let Some(hours) = stage.hours.filter(|_| self.hardware.device.gpu.is_some()) else {
            return stage;
        };

        for Variant { change, config, gpus } in variants {
            let hardware = Hardware { config, ..self.hardware };
            let changed = estimate(&Estimator { hardware, gpus: *gpus, ..*self });
            let saving = 1.0 - changed.hours.unwrap_or(hours) / hours;
            if saving >= MIN_SAVING {
                stage.advice.push(format!("{change} would save {:.0}%", 100.0 * saving));
            }
        }
        stage
    }
}
