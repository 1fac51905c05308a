//! The ranges of numbers, and settings that conflict.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use arc_data::files::bad_input;
use arc_envs::EnvConfig;
use arc_envs::puzzles::{Answer, PythonTool};
use arc_rollout::Budget;
use arc_rollout::servers::{ServerApi, TeacherApi, TeacherSettings};
use arc_trainer::Loss;

use crate::config::{Backend, Config};
use crate::stages::SamplerChoice;

const DEFAULT_EPISODE_TOKENS: usize = 32_768;

/// The upper bounds only catch typos, before they overflow or exhaust something.
const COUNT: RangeInclusive<f64> = 1.0..=1e9;
const RATE: RangeInclusive<f64> = 0.0..=1.0;
const BETA: RangeInclusive<f64> = 0.0..=0.999_999;

impl Config {
    /// Checks what the types cannot.
    pub fn validate(&self) -> Result<()> {
        if self.model.name.trim().is_empty() {
            let hint = r#"add `name = "Qwen/Qwen3-14B"`, or a folder, under `[model]`"#;
            return Err(bad_input("`model.name` is missing", hint));
        }
        self.check_numbers()?;
        let lists =
            [("distill", &self.distill.tasks), ("rl", &self.rl.tasks), ("eval", &self.eval.tasks)];
        for (section, sources) in lists {
            for source in sources {
                let env = self.env_named(source.env.as_deref())?;
                if source.generate.is_some() {
                    env.kind()
                        .check_generation(source)
                        .with_context(|| format!("`{section}.tasks`"))?;
                }
            }
            if sources.is_empty()
                || sources.iter().any(|s| s.ids.as_ref().is_some_and(Vec::is_empty))
            {
                let message = format!("`{section}.tasks` has an empty list");
                return Err(bad_input(message, "name some tasks, or leave the key out"));
            }
        }
        self.check_envs()?;
        let conflict = self.conflicts().into_iter().find(|(applies, ..)| *applies);
        conflict.map_or(Ok(()), |(_, message, hint)| Err(bad_input(message, hint)))
    }

    /// Checks only that each number lies in its range.
    pub fn check_numbers(&self) -> Result<()> {
        let own =
            self.numbers().into_iter().map(|(key, value, range)| (key.to_owned(), value, range));
        let of_envs = self.all_envs().iter().flat_map(env_numbers).collect::<Vec<_>>();
        let weights = self.rl.tasks.iter().filter_map(|source| source.weight);
        let weights = weights.map(|weight| ("rl.tasks.weight".to_owned(), weight, 1e-9..=1e9));
        let others = self.teachers().flat_map(teacher_numbers).chain(of_envs).chain(weights);
        for (key, value, range) in own.chain(others) {
            if !range.contains(&value) {
                let hint = format!("choose a value from {} to {}", range.start(), range.end());
                return Err(bad_input(format!("`{key}` cannot be {value}"), hint));
            }
        }
        Ok(())
    }

    /// The size of one context of an episode, for a model of so many positions.
    pub fn budget(&self, positions: usize) -> Result<Budget> {
        let context @ (context_key, context_tokens) = match self.episode.context_tokens {
            None => ("episode.max_tokens", self.episode.max_tokens),
            given => ("episode.context_tokens", given),
        };
        let limits = [context, ("sft.max_tokens", self.sft.max_tokens)];
        if let Some((key, _)) =
            limits.iter().find(|(_, limit)| limit.is_some_and(|n| n > positions))
        {
            let message = format!("`{key}` is more than the model's {positions} positions");
            return Err(bad_input(message, "lower it, or stretch them with `model.yarn`"));
        }
        let max_tokens = context_tokens.unwrap_or(positions.min(DEFAULT_EPISODE_TOKENS));
        let answer_tokens = self.episode.answer_tokens.unwrap_or(max_tokens.div_ceil(8));
        if answer_tokens >= max_tokens {
            let message =
                format!("`episode.answer_tokens` leaves nothing of the episode's {max_tokens}");
            return Err(bad_input(message, format!("lower it, or raise `{context_key}`")));
        }
        Ok(Budget { max_tokens, answer_tokens, max_calls: self.episode.max_calls })
    }

    fn teachers(&self) -> impl Iterator<Item = (&'static str, &TeacherSettings)> {
        let sections = [
            ("teacher", Some(&self.teacher)),
            ("escalation", self.escalation.as_ref()),
            ("proposer", self.proposer.as_ref()),
        ];
        sections.into_iter().filter_map(|(name, settings)| Some((name, settings?)))
    }

    /// Whether each applies, what it is, and a hint.
    fn conflicts(&self) -> [(bool, &'static str, &'static str); 15] {
        let Self { devices, episode, harness, rl, sampler, servers, trainer, .. } = self;
        let any_teacher =
            |is: fn(&TeacherSettings) -> bool| self.teachers().any(|(_, each)| is(each));
        let has_servers = servers.api != ServerApi::None;
        let repeats = |gpus: &&Vec<usize>| (1..gpus.len()).any(|at| gpus[..at].contains(&gpus[at]));
        [
            (
                self.model.shard == Some(true) && self.model.backend == Backend::Native,
                "`model.shard` needs the transformers back end",
                "leave out `model.backend`",
            ),
            (
                trainer.offload && !trainer.recompute,
                "`trainer.offload` moves the inputs that `trainer.recompute` keeps",
                "turn both on, or neither",
            ),
            (
                !has_servers && !servers.urls.is_empty(),
                "`servers.urls` is given without `servers.api`",
                r#"set it to "vllm" or "sglang""#,
            ),
            (
                !has_servers && self.eval.sampler == SamplerChoice::Servers,
                "`eval.sampler` is \"servers\", and the config has none",
                r#"set `servers.api` to "vllm" or "sglang""#,
            ),
            (
                has_servers && sampler.deterministic,
                "`sampler.deterministic` cannot hold for servers",
                r#"set `servers.api` to "none""#,
            ),
            (
                sampler.staleness > 0 && sampler.deterministic,
                "`sampler.deterministic` cannot hold while episodes outlive an update",
                "set `sampler.staleness` to 0",
            ),
            (
                rl.entropy.target.is_some() && rl.entropy.target_share.is_some(),
                "`rl.entropy` has both `target` and `target_share`",
                "leave out one of them",
            ),
            (
                self.sft.start_from == "sft" || self.sft.start_from.starts_with("sft/step-"),
                "`sft.start_from` names the stage itself",
                "name the folder, as in \"runs/first/sft\", and give this run another `run.dir`",
            ),
            (
                [&devices.sft, &devices.rl, &devices.servers, &devices.eval].iter().any(repeats),
                "a list in `[devices]` names a GPU twice",
                "name each once",
            ),
            (
                harness.answer == Answer::Grid && harness.check,
                "`harness.check` needs a program, and `harness.answer` is \"grid\"",
                "leave out one of them",
            ),
            (
                harness.python == PythonTool::None && harness.utils,
                "`harness.utils` is of no use without `harness.python`",
                "leave out one of them",
            ),
            (
                episode
                    .max_tokens
                    .zip(episode.context_tokens)
                    .is_some_and(|(whole, one)| whole <= one),
                "`episode.max_tokens` is no more than `episode.context_tokens`, so nothing would be summarised",
                "raise it, as it bounds all of an episode's contexts together",
            ),
            (
                rl.loss == Loss::Gspo && rl.updates > 1 && self.has_segments(),
                "GSPO takes one update a step on episodes with summaries or personas",
                "set `rl.updates` to 1, or choose another `rl.loss`",
            ),
            (
                any_teacher(|teacher| teacher.images && teacher.api == TeacherApi::Harmony),
                "Harmony has no `images`",
                "leave the key out",
            ),
            (
                any_teacher(|t| t.max_cost.is_some() && t.input_price + t.output_price == 0.0),
                "`max_cost` would never be reached, as the model has no prices",
                "set `input_price` and `output_price`, or use `max_total_tokens`",
            ),
        ]
    }

    fn numbers(&self) -> Vec<(&'static str, f64, RangeInclusive<f64>)> {
        let Self {
            run, lora, episode, sandbox, sampler, trainer, optimizer, sft, rl, eval, ..
        } = self;
        let Self { model, devices, servers, submit, .. } = self;
        let original_positions = model.yarn.and_then(|yarn| yarn.original_positions);
        let given = |value: Option<usize>| value.unwrap_or(1) as f64;
        vec![
            ("run.keep_checkpoints", run.keep_checkpoints as f64, COUNT),
            ("run.keep_every", run.keep_every.unwrap_or(1) as f64, COUNT),
            ("model.yarn.factor", model.yarn.map_or(1.0, |yarn| yarn.factor), 1.0..=1024.0),
            ("model.yarn.original_positions", original_positions.unwrap_or(1).into(), COUNT),
            ("devices.cpu_ranks", devices.cpu_ranks as f64, 1.0..=256.0),
            ("devices.memory_gb", devices.memory_gb.unwrap_or(1.0), 0.001..=1e5),
            ("devices.peak_tflops", devices.peak_tflops.unwrap_or(1.0), 1e-6..=1e6),
            ("devices.patience_seconds", devices.patience_seconds, 2.0..=1e6),
            ("servers.gpus_each", servers.gpus_each as f64, 1.0..=64.0),
            ("servers.episodes_each", servers.episodes_each as f64, 1.0..=4096.0),
            ("servers.staleness", servers.staleness as f64, 0.0..=16.0),
            ("servers.patience_seconds", servers.patience_seconds, 0.0..=1e6),
            ("servers.timeout_seconds", servers.timeout_seconds, 0.01..=1e6),
            ("episode.max_calls", given(episode.max_calls), COUNT),
            ("lora.rank", lora.rank.into(), 1.0..=4096.0),
            ("lora.alpha", lora.alpha.into(), 1.0..=4096.0),
            ("episode.max_tokens", given(episode.max_tokens), COUNT),
            ("episode.context_tokens", given(episode.context_tokens), COUNT),
            ("episode.answer_tokens", given(episode.answer_tokens), COUNT),
            ("distill.min_reward", self.distill.min_reward.unwrap_or(0.0), -1e9..=1e9),
            ("games.max_actions", self.games.max_actions as f64, 1.0..=1e6),
            ("games.timeout_seconds", self.games.timeout_seconds, 0.01..=86_400.0),
            ("sandbox.timeout_seconds", sandbox.timeout_seconds, 0.01..=86_400.0),
            ("sandbox.memory_mb", sandbox.memory_mb as f64, 256.0..=1e7),
            ("sandbox.scratch_mb", sandbox.scratch_mb as f64, 1.0..=1e7),
            ("sandbox.output_bytes", sandbox.output_bytes as f64, 16.0..=1e6),
            ("sampler.memory_gb", sampler.memory_gb, 0.001..=1e4),
            ("sampler.max_episodes", sampler.max_episodes as f64, 1.0..=4096.0),
            ("sampler.staleness", sampler.staleness as f64, 0.0..=16.0),
            ("sampler.draft_tokens", given(sampler.draft_tokens), 0.0..=8.0),
            ("trainer.micro_batch_tokens", trainer.micro_batch_tokens as f64, COUNT),
            ("optimizer.beta1", optimizer.beta1, BETA),
            ("optimizer.beta2", optimizer.beta2, BETA),
            ("optimizer.epsilon", optimizer.epsilon, 1e-20..=1.0),
            ("optimizer.weight_decay", optimizer.weight_decay, 0.0..=10.0),
            ("optimizer.max_grad_norm", optimizer.max_grad_norm, 1e-6..=f64::INFINITY),
            ("distill.attempts", self.distill.attempts as f64, 1.0..=1e4),
            ("distill.traces_per_task", self.distill.traces_per_task as f64, 1.0..=1e4),
            ("eval.call_caps", given(eval.call_caps.iter().copied().min()), COUNT),
            ("sft.epochs", sft.epochs, 1e-6..=1e6),
            ("sft.steps", sft.steps.unwrap_or(1) as f64, COUNT),
            ("sft.batch_size", sft.batch_size as f64, 1.0..=1e6),
            ("sft.learning_rate", sft.learning_rate, RATE),
            ("sft.warmup", sft.warmup, RATE),
            ("sft.checkpoint_every", sft.checkpoint_every as f64, COUNT),
            ("sft.validation", sft.validation, 0.0..=0.9),
            ("sft.max_tokens", given(sft.max_tokens), COUNT),
            ("sft.max_per_task", given(sft.max_per_task), COUNT),
            ("rl.steps", rl.steps as f64, COUNT),
            // One episode has nothing to be compared with.
            ("rl.group_size", rl.group_size as f64, 2.0..=4096.0),
            ("rl.groups", rl.groups as f64, 1.0..=4096.0),
            ("rl.refills", rl.refills as f64, 0.0..=1e4),
            ("rl.updates", rl.updates as f64, 1.0..=rl.groups as f64),
            ("rl.learning_rate", rl.learning_rate, RATE),
            ("rl.warmup", rl.warmup, RATE),
            ("rl.checkpoint_every", rl.checkpoint_every as f64, COUNT),
            ("rl.clip.low", rl.clip.low.unwrap_or(0.0), RATE),
            ("rl.clip.high", rl.clip.high.unwrap_or(0.0), 0.0..=1e6),
            ("rl.mask.token", rl.mask.token, 1e-6..=1.0),
            ("rl.mask.sequence", rl.mask.sequence.unwrap_or(3.0), 1.0..=1e30),
            ("rl.entropy.target", rl.entropy.target.unwrap_or(0.0), 0.0..=20.0),
            ("rl.entropy.target_share", rl.entropy.target_share.unwrap_or(0.0), 0.0..=100.0),
            ("rl.entropy.coef_delta", rl.entropy.coef_delta, RATE),
            ("rl.entropy.coef_max", rl.entropy.coef_max, 0.0..=100.0),
            ("rl.validation", rl.validation, 0.0..=0.9),
            ("rl.validation_samples", rl.validation_samples as f64, 1.0..=4096.0),
            ("rl.rollbacks", rl.rollbacks as f64, 0.0..=100.0),
            ("iterate.rounds", self.iterate.rounds as f64, 1.0..=1000.0),
            ("rl.kl", rl.kl, 0.0..=1e3),
            ("rl.shaping.weight", rl.shaping.weight, 0.0..=0.99),
            ("rl.patience", rl.patience as f64, COUNT),
            ("rl.max_sampler_gap", rl.max_sampler_gap, 0.0..=f64::INFINITY),
            ("rl.clip.sampler_weight", rl.clip.sampler_weight, 1.0..=1e6),
            ("eval.samples", eval.samples as f64, 1.0..=4096.0),
            ("eval.temperature", eval.temperature, 0.0..=10.0),
            ("eval.top_k", eval.top_k as f64, 0.0..=1e9),
            ("eval.top_p", eval.top_p, 1e-6..=1.0),
            ("eval.min_p", eval.min_p, RATE),
            ("submit.agreement", submit.agreement as f64, 1.0..=4096.0),
            ("submit.max_episodes", given(submit.max_episodes), 1.0..=4096.0),
            ("submit.ttt.after", submit.ttt.after as f64, 0.0..=4096.0),
            ("submit.ttt.steps", submit.ttt.steps as f64, 1.0..=1e4),
            ("submit.ttt.groups", submit.ttt.groups as f64, 1.0..=4096.0),
            ("submit.ttt.group_size", submit.ttt.group_size as f64, 2.0..=4096.0),
            ("submit.ttt.learning_rate", submit.ttt.learning_rate.unwrap_or(0.0), RATE),
            ("submit.ttt.episodes", submit.ttt.episodes as f64, 1.0..=4096.0),
        ]
    }
}

fn env_numbers(env: &EnvConfig) -> Vec<(String, f64, RangeInclusive<f64>)> {
    let (settings, any) = (&env.settings, -1e9..=1e9);
    let weights =
        settings.reward_weights.iter().map(|weight| ("reward_weights", *weight, any.clone()));
    let numbers = [
        ("own_reward_weight", settings.own_reward_weight, any.clone()),
        ("pass_reward", settings.pass_reward, any.clone()),
        ("timeout_seconds", settings.timeout_seconds, 0.01..=1e6),
        ("patience_seconds", settings.patience_seconds, 0.0..=1e6),
        ("concurrency", settings.concurrency.unwrap_or(1) as f64, 1.0..=4096.0),
    ];
    let named = |(key, value, range)| (format!("{}.{key}", env.section()), value, range);
    weights.chain(numbers).map(named).collect()
}

fn teacher_numbers(
    (section, teacher): (&str, &TeacherSettings),
) -> [(String, f64, RangeInclusive<f64>); 7] {
    let numbers = [
        ("concurrency", teacher.concurrency as f64, 1.0..=4096.0),
        ("temperature", teacher.temperature.unwrap_or(0.0), 0.0..=10.0),
        ("timeout_seconds", teacher.timeout_seconds, 0.01..=1e6),
        ("retries", teacher.retries.into(), 0.0..=1e4),
        ("input_price", teacher.input_price, 0.0..=1e9),
        ("output_price", teacher.output_price, 0.0..=1e9),
        ("max_cost", teacher.max_cost.unwrap_or(0.0), 0.0..=1e12),
    ];
    numbers.map(|(key, value, range)| (format!("{section}.{key}"), value, range))
}
