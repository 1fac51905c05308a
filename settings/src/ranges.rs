//! The allowed range of each number in a config.
//!
//! Most upper bounds only catch typos, before these overflow a number or exhaust a resource.

use std::ops::RangeInclusive;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_envs::EnvConfig;
use arc_rollout::servers::TeacherSettings;

use crate::config::Config;

const COUNT: RangeInclusive<f64> = 1.0..=1e9;
const FRACTION: RangeInclusive<f64> = 0.0..=1.0;
const ADAM_BETA: RangeInclusive<f64> = 0.0..=0.999_999;
const REWARD: RangeInclusive<f64> = -1e9..=1e9;

impl Config {
    /// Checks only that each number lies in its range.
    pub fn check_numbers(&self) -> Result<()> {
        self.check_run_and_model_numbers()?;
        self.check_device_numbers()?;
        self.check_sampling_numbers()?;
        self.check_episode_numbers()?;
        self.check_trainer_numbers()?;
        self.check_distill_numbers()?;
        self.check_sft_numbers()?;
        self.check_rl_numbers()?;
        self.check_eval_numbers()?;
        self.check_submit_numbers()?;
        for (section, teacher) in self.teachers() {
            check_teacher_numbers(section, teacher)?;
        }
        for env in self.all_envs() {
            check_env_numbers(&env)?;
        }
        Ok(())
    }

    fn check_run_and_model_numbers(&self) -> Result<()> {
        check("run.keep_checkpoints", self.run.keep_checkpoints, COUNT)?;
        check("run.keep_every", self.run.keep_every, COUNT)?;
        if let Some(yarn) = self.model.yarn {
            check("model.yarn.factor", yarn.factor, 1.0..=1024.0)?;
            check("model.yarn.original_positions", yarn.original_positions, COUNT)?;
        }
        check("lora.rank", self.lora.rank, 1.0..=4096.0)?;
        check("lora.alpha", self.lora.alpha, 1.0..=4096.0)
    }

    fn check_device_numbers(&self) -> Result<()> {
        let devices = &self.devices;
        check("devices.cpu_ranks", devices.cpu_ranks, 1.0..=256.0)?;
        check("devices.memory_gb", devices.memory_gb, 0.001..=1e5)?;
        check("devices.peak_tflops", devices.peak_tflops, 1e-6..=1e6)?;
        check("devices.patience_seconds", devices.patience_seconds, 2.0..=1e6)
    }

    fn check_sampling_numbers(&self) -> Result<()> {
        let Self { servers, sampler, .. } = self;
        check("servers.gpus_each", servers.gpus_each, 1.0..=64.0)?;
        check("servers.episodes_each", servers.episodes_each, 1.0..=4096.0)?;
        check("servers.staleness", servers.staleness, 0.0..=16.0)?;
        check("servers.patience_seconds", servers.patience_seconds, 0.0..=1e6)?;
        check("servers.timeout_seconds", servers.timeout_seconds, 0.01..=1e6)?;

        check("sampler.memory_gb", sampler.memory_gb, 0.001..=1e4)?;
        check("sampler.max_episodes", sampler.max_episodes, 1.0..=4096.0)?;
        check("sampler.staleness", sampler.staleness, 0.0..=16.0)?;
        check("sampler.draft_tokens", sampler.draft_tokens, 0.0..=8.0)
    }

    fn check_episode_numbers(&self) -> Result<()> {
        let Self { episode, games, sandbox, .. } = self;
        check("episode.max_calls", episode.max_calls, COUNT)?;
        check("episode.max_tokens", episode.max_tokens, COUNT)?;
        check("episode.context_tokens", episode.context_tokens, COUNT)?;
        check("episode.answer_tokens", episode.answer_tokens, COUNT)?;

        check("games.max_actions", games.max_actions, 1.0..=1e6)?;
        check("games.timeout_seconds", games.timeout_seconds, 0.01..=86_400.0)?;

        check("sandbox.timeout_seconds", sandbox.timeout_seconds, 0.01..=86_400.0)?;
        check("sandbox.memory_mb", sandbox.memory_mb, 256.0..=1e7)?;
        check("sandbox.scratch_mb", sandbox.scratch_mb, 1.0..=1e7)?;
        check("sandbox.output_bytes", sandbox.output_bytes, 16.0..=1e6)
    }

    fn check_trainer_numbers(&self) -> Result<()> {
        let Self { trainer, optimizer, .. } = self;
        check("trainer.micro_batch_tokens", trainer.micro_batch_tokens, COUNT)?;
        check("optimizer.beta1", optimizer.beta1, ADAM_BETA)?;
        check("optimizer.beta2", optimizer.beta2, ADAM_BETA)?;
        check("optimizer.epsilon", optimizer.epsilon, 1e-20..=1.0)?;
        check("optimizer.weight_decay", optimizer.weight_decay, 0.0..=10.0)?;
        check("optimizer.max_grad_norm", optimizer.max_grad_norm, 1e-6..=f64::INFINITY)
    }

    fn check_distill_numbers(&self) -> Result<()> {
        let Self { distill, iterate, .. } = self;
        check("distill.min_reward", distill.min_reward, REWARD)?;
        check("distill.attempts", distill.attempts, 1.0..=1e4)?;
        check("distill.traces_per_task", distill.traces_per_task, 1.0..=1e4)?;
        check("iterate.rounds", iterate.rounds, 1.0..=1000.0)
    }

    fn check_sft_numbers(&self) -> Result<()> {
        let sft = &self.sft;
        check("sft.epochs", sft.epochs, 1e-6..=1e6)?;
        check("sft.steps", sft.steps, COUNT)?;
        check("sft.batch_size", sft.batch_size, 1.0..=1e6)?;
        check("sft.learning_rate", sft.learning_rate, FRACTION)?;
        check("sft.warmup", sft.warmup, FRACTION)?;
        check("sft.balance_ranks", sft.balance_ranks, 1.0..=1024.0)?;
        check("sft.eval_every", sft.eval_every, COUNT)?;
        check("sft.checkpoint_every", sft.checkpoint_every, COUNT)?;
        check("sft.validation", sft.validation, 0.0..=0.9)?;
        check("sft.max_tokens", sft.max_tokens, COUNT)?;
        check("sft.max_per_task", sft.max_per_task, COUNT)
    }

    fn check_rl_numbers(&self) -> Result<()> {
        let rl = &self.rl;
        check("rl.steps", rl.steps, COUNT)?;
        // In a group of one, the episode's reward has nothing to be compared with.
        let compares_rewards = !rl.distill.is_on() || rl.distill.reward_weight > 0.0;
        let min_group_size = if compares_rewards { 2.0 } else { 1.0 };
        check("rl.group_size", rl.group_size, min_group_size..=4096.0)?;
        check("rl.groups", rl.groups, 1.0..=4096.0)?;
        check("rl.refills", rl.refills, 0.0..=1e4)?;
        check("rl.updates", rl.updates, 1.0..=rl.groups as f64)?;
        check("rl.learning_rate", rl.learning_rate, FRACTION)?;
        check("rl.warmup", rl.warmup, FRACTION)?;
        check("rl.eval_every", rl.eval_every, COUNT)?;
        check("rl.checkpoint_every", rl.checkpoint_every, COUNT)?;

        check("rl.clip.low", rl.clip.low, FRACTION)?;
        check("rl.clip.high", rl.clip.high, 0.0..=1e6)?;
        check("rl.clip.sampler_weight", rl.clip.sampler_weight, 1.0..=1e6)?;
        check("rl.mask.token", rl.mask.token, 1e-6..=1.0)?;
        check("rl.mask.sequence", rl.mask.sequence, 1.0..=1e30)?;
        check("rl.entropy.target", rl.entropy.target, 0.0..=20.0)?;
        check("rl.entropy.target_share", rl.entropy.target_share, 0.0..=100.0)?;
        check("rl.entropy.coef_delta", rl.entropy.coef_delta, FRACTION)?;
        check("rl.entropy.coef_max", rl.entropy.coef_max, 0.0..=100.0)?;
        check("rl.kl", rl.kl, 0.0..=1e3)?;
        check("rl.shaping.weight", rl.shaping.weight, 0.0..=0.99)?;

        check("rl.distill.weight", rl.distill.weight, 1e-9..=1e3)?;
        check("rl.distill.reward_weight", rl.distill.reward_weight, 0.0..=1e3)?;
        check("rl.distill.concurrency", rl.distill.concurrency, 1.0..=4096.0)?;
        check("rl.distill.timeout_seconds", rl.distill.timeout_seconds, 0.01..=1e6)?;
        check("rl.distill.retries", rl.distill.retries, 0.0..=1e4)?;
        check("rl.hints.first_share", rl.hints.first_share, 0.001..=1.0)?;
        check("rl.hints.max_change", rl.hints.max_change, 0.001..=1.0)?;

        check("rl.validation", rl.validation, 0.0..=0.9)?;
        check("rl.validation_samples", rl.validation_samples, 1.0..=4096.0)?;
        check("rl.rollbacks", rl.rollbacks, 0.0..=100.0)?;
        check("rl.patience", rl.patience, COUNT)?;
        check("rl.max_sampler_gap", rl.max_sampler_gap, 0.0..=f64::INFINITY)?;

        for entry in &rl.tasks {
            check("rl.tasks.weight", entry.weight, 1e-9..=1e9)?;
        }
        Ok(())
    }

    fn check_eval_numbers(&self) -> Result<()> {
        let eval = &self.eval;
        check("eval.call_caps", eval.call_caps.iter().copied().min(), COUNT)?;
        check("eval.samples", eval.samples, 1.0..=4096.0)?;
        check("eval.temperature", eval.temperature, 0.0..=10.0)?;
        check("eval.top_k", eval.top_k, 0.0..=1e9)?;
        check("eval.top_p", eval.top_p, 1e-6..=1.0)?;
        check("eval.min_p", eval.min_p, FRACTION)
    }

    fn check_submit_numbers(&self) -> Result<()> {
        let submit = &self.submit;
        check("submit.agreement", submit.agreement, 1.0..=4096.0)?;
        check("submit.max_episodes", submit.max_episodes, 1.0..=4096.0)?;
        check("submit.ttt.after", submit.ttt.after, 0.0..=4096.0)?;
        check("submit.ttt.steps", submit.ttt.steps, 1.0..=1e4)?;
        check("submit.ttt.groups", submit.ttt.groups, 1.0..=4096.0)?;
        check("submit.ttt.group_size", submit.ttt.group_size, 2.0..=4096.0)?;
        check("submit.ttt.learning_rate", submit.ttt.learning_rate, FRACTION)?;
        check("submit.ttt.episodes", submit.ttt.episodes, 1.0..=4096.0)
    }
}

fn check_teacher_numbers(section: &str, teacher: &TeacherSettings) -> Result<()> {
    let key = |name: &str| format!("{section}.{name}");
    check(&key("concurrency"), teacher.concurrency, 1.0..=4096.0)?;
    check(&key("temperature"), teacher.temperature, 0.0..=10.0)?;
    check(&key("timeout_seconds"), teacher.timeout_seconds, 0.01..=1e6)?;
    check(&key("retries"), teacher.retries, 0.0..=1e4)?;
    check(&key("input_price"), teacher.input_price, 0.0..=1e9)?;
    check(&key("output_price"), teacher.output_price, 0.0..=1e9)?;
    check(&key("max_cost"), teacher.max_cost, 0.0..=1e12)
}

fn check_env_numbers(env: &EnvConfig) -> Result<()> {
    let settings = &env.settings;
    let key = |name: &str| format!("{}.{name}", env.section());
    for &weight in &settings.reward_weights {
        check(&key("reward_weights"), weight, REWARD)?;
    }
    check(&key("own_reward_weight"), settings.own_reward_weight, REWARD)?;
    check(&key("pass_reward"), settings.pass_reward, REWARD)?;
    check(&key("timeout_seconds"), settings.timeout_seconds, 0.01..=1e6)?;
    check(&key("patience_seconds"), settings.patience_seconds, 0.0..=1e6)?;
    check(&key("concurrency"), settings.concurrency, 1.0..=4096.0)
}

/// Refuses NaN and any other value outside `range`. An optional key that is not set passes.
fn check(key: &str, value: impl Number, range: RangeInclusive<f64>) -> Result<()> {
    if let Some(value) = value.to_f64()
        && !range.contains(&value)
    {
        let hint = format!("choose a value from {} to {}", range.start(), range.end());
        return Err(bad_input(format!("`{key}` cannot be {value}"), hint));
    }
    Ok(())
}

/// The type of a numeric config key.
trait Number {
    /// `None` if the key is optional and not set.
    fn to_f64(self) -> Option<f64>;
}

impl Number for f64 {
    fn to_f64(self) -> Option<f64> {
        Some(self)
    }
}

impl Number for u32 {
    fn to_f64(self) -> Option<f64> {
        Some(self.into())
    }
}

impl Number for u64 {
    fn to_f64(self) -> Option<f64> {
        Some(self as f64)
    }
}

impl Number for usize {
    fn to_f64(self) -> Option<f64> {
        Some(self as f64)
    }
}

impl<T: Number> Number for Option<T> {
    fn to_f64(self) -> Option<f64> {
        self?.to_f64()
    }
}
