//! Refuses settings that are each valid alone, but cannot work together.

use anyhow::Result;
use arc_data::files::bad_input;
use arc_envs::puzzles::{Answer, PythonTool};
use arc_rollout::servers::{ServerApi, TeacherApi};
use arc_trainer::Loss;

use crate::config::Config;
use crate::guidance::OnPolicySettings;
use crate::sections::Backend;
use crate::stages::SamplerChoice;

impl Config {
    pub(crate) fn check_conflicts(&self) -> Result<()> {
        self.check_hardware_conflicts()?;
        self.check_sampling_conflicts()?;
        self.check_training_conflicts()?;
        self.check_distillation_conflicts()?;
        self.check_episode_conflicts()?;
        self.check_teacher_conflicts()
    }

    fn check_hardware_conflicts(&self) -> Result<()> {
        if self.model.shard == Some(true) && self.model.backend == Backend::Native {
            let message = "`model.shard` needs the transformers back end";
            return Err(bad_input(message, "leave out `model.backend`"));
        }
        if self.trainer.offload && !self.trainer.recompute {
            let message = "`trainer.offload` needs `trainer.recompute`, because it offloads the \
                           layer inputs that gradient checkpointing keeps";
            return Err(bad_input(message, "turn both on, or neither"));
        }
        if self.devices.lists().iter().any(|(_, gpus)| has_duplicate(gpus)) {
            let message = "a list in `[devices]` names a GPU twice";
            return Err(bad_input(message, "name each GPU once"));
        }
        Ok(())
    }

    fn check_sampling_conflicts(&self) -> Result<()> {
        let has_servers = self.servers.api != ServerApi::None;
        if !has_servers && !self.servers.urls.is_empty() {
            let message = "`servers.urls` is given without `servers.api`";
            return Err(bad_input(message, r#"set `servers.api` to "vllm" or "sglang""#));
        }
        if !has_servers && self.eval.sampler == SamplerChoice::Servers {
            let message = r#"`eval.sampler` is "servers", and the config has no servers"#;
            return Err(bad_input(message, r#"set `servers.api` to "vllm" or "sglang""#));
        }
        if has_servers && self.sampler.deterministic {
            let message = "`sampler.deterministic` cannot be used with servers";
            return Err(bad_input(message, r#"set `servers.api` to "none""#));
        }
        Ok(())
    }

    fn check_training_conflicts(&self) -> Result<()> {
        let Self { sft, rl, .. } = self;
        if rl.entropy.target.is_some() && rl.entropy.target_share.is_some() {
            let message = "`rl.entropy` has both `target` and `target_share`";
            return Err(bad_input(message, "leave out one of them"));
        }
        if sft.start_from == "sft" || sft.start_from.starts_with("sft/step-") {
            let hint =
                r#"name the folder, as in "runs/first/sft", and give this run another `run.dir`"#;
            return Err(bad_input("`sft.start_from` names the stage itself", hint));
        }
        if rl.loss == Loss::Gspo && rl.updates > 1 && self.has_segments() {
            let message = "GSPO takes one update a step on episodes with summaries or personas";
            return Err(bad_input(message, "set `rl.updates` to 1, or choose another `rl.loss`"));
        }
        Ok(())
    }

    fn check_distillation_conflicts(&self) -> Result<()> {
        let distill = &self.rl.distill;
        if !distill.is_on() && *distill != OnPolicySettings::default() {
            let message = "`[rl.distill]` has settings, and names no teacher";
            return Err(bad_input(message, "set `rl.distill.model` or `rl.distill.url`"));
        }
        if distill.is_on() && self.rl.loss == Loss::Gspo {
            let message = "GSPO has one ratio for each episode, and `rl.distill` gives each token an \
                           advantage of its own";
            return Err(bad_input(message, r#"set `rl.loss` to "grpo" or "cispo""#));
        }

        let Some(name) = distill.model.as_deref().filter(|_| distill.url.is_none()) else {
            return Ok(());
        };
        if name.trim().is_empty() {
            return Err(bad_input("`rl.distill.model` is empty", "name a model, or leave it out"));
        }
        if name == "rl" || name == "best" || name.starts_with("rl/step-") {
            let message = "`rl.distill.model` names the stage itself, which changes as it trains";
            return Err(bad_input(message, "export that checkpoint, and name the export's folder"));
        }
        Ok(())
    }

    fn check_episode_conflicts(&self) -> Result<()> {
        let Self { harness, episode, .. } = self;
        if harness.answer == Answer::Grid && harness.check {
            let message = r#"`harness.check` needs a program, and `harness.answer` is "grid""#;
            return Err(bad_input(message, "leave out one of them"));
        }
        if harness.python == PythonTool::None && harness.utils {
            let message = "`harness.utils` is of no use without `harness.python`";
            return Err(bad_input(message, "leave out one of them"));
        }
        if let Some(max_tokens) = episode.max_tokens
            && let Some(context_tokens) = episode.context_tokens
            && max_tokens <= context_tokens
        {
            let message = "`episode.max_tokens` is no more than `episode.context_tokens`, so \
                           nothing would be summarised";
            let hint =
                "raise `episode.max_tokens`, which limits all of an episode's contexts together";
            return Err(bad_input(message, hint));
        }
        Ok(())
    }

    fn check_teacher_conflicts(&self) -> Result<()> {
        for (section, teacher) in self.teachers() {
            if teacher.api == TeacherApi::Local && section != "teacher" {
                let message =
                    format!("`{section}.api` is \"local\", which only `[teacher]` can be");
                return Err(bad_input(message, "run the model on a server, and give its `url`"));
            }
            if teacher.api == TeacherApi::Local && teacher.images {
                return Err(bad_input("a local teacher is shown no `images`", "leave the key out"));
            }
            if teacher.images && teacher.api == TeacherApi::Harmony {
                return Err(bad_input("Harmony has no `images`", "leave the key out"));
            }
            if teacher.max_cost.is_some() && teacher.input_price + teacher.output_price == 0.0 {
                let message = "`max_cost` would never be reached, as the model has no prices";
                let hint = "set `input_price` and `output_price`, or use `max_total_tokens`";
                return Err(bad_input(message, hint));
            }
        }
        Ok(())
    }
}

fn has_duplicate(gpus: &[usize]) -> bool {
    gpus.iter().enumerate().any(|(index, gpu)| gpus[..index].contains(gpu))
}
