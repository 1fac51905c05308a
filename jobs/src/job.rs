//! A config that has been checked, with its model's description and the host that it runs on.

use std::sync::OnceLock;

use anyhow::Result;
use arc_rollout::{Budget, CancellationToken};
use arc_runfolder::{BaseModel, RunFolder, legacy_chat_format};
use arc_settings::Config;

use crate::host::Host;
use crate::teacher_model::{Student, TeacherModel};

/// What every command starts from. It holds no weights, data or processes: each command loads those
/// that it needs.
pub struct Job {
    pub(crate) config: Config,
    pub(crate) host: Host,
    pub(crate) model: BaseModel,
    /// The teacher of `[rl.distill]`. Only [`Job::with_teacher`] opens it.
    pub(crate) teacher: Option<TeacherModel>,
    /// The size of an episode, which by default depends on the model.
    pub(crate) budget: Budget,
    /// Set by a signal, a deadline or a fatal failure, to end the work on all threads.
    pub(crate) cancellation: CancellationToken,
    free_gpu_bytes: OnceLock<Option<u64>>,
}

impl Job {
    /// Checks the config, and reads the model's config and tokenizer.
    pub fn new(config: Config, mut host: Host) -> Result<Self> {
        config.validate()?;
        let fetch = (host.fetch_model)(&config.model.name, config.model.revision.as_deref());
        let format = legacy_chat_format(&config.run.dir).filter(|_| !config.model_is_teacher);
        let model = BaseModel::open(&config, format, fetch, host.plugins.transformers)?;
        for warning in model.format.warnings() {
            host.progress.warn(warning);
        }
        let budget = config.budget(model.shape.positions())?;

        let cancellation = CancellationToken::default();
        host.followers.forward_signals_to(cancellation.cell());
        Ok(Self {
            config,
            host,
            model,
            teacher: None,
            budget,
            cancellation,
            free_gpu_bytes: OnceLock::new(),
        })
    }

    /// Opens the teacher of on-policy distillation, if the config has one. The RL stage and its plan
    /// need this, and no other command should fail for a teacher that it does not use.
    pub fn with_teacher(self) -> Result<Self> {
        let student = Student {
            config: &self.config,
            model: &self.model,
            context_tokens: self.budget.max_tokens,
            run: self.run_folder(),
        };
        Ok(Self { teacher: TeacherModel::open(&student, &self.host)?, ..self })
    }

    /// The config under which `distill` samples from this job's local teacher.
    pub fn local_teachers_config(self) -> Config {
        self.config.for_local_teacher(self.budget)
    }

    /// The teacher's model, if the ranks hold it beside the student's.
    pub(crate) fn separate_teacher(&self) -> Option<&BaseModel> {
        self.teacher.as_ref()?.separate()
    }

    pub(crate) fn run_folder(&self) -> RunFolder<'_> {
        RunFolder::new(&self.config, &self.model, &self.host.progress, self.host.plugins.wandb)
    }

    /// What other programs had left of the GPU when this was first asked, before the model was loaded.
    pub(crate) fn free_gpu_bytes(&self) -> Option<u64> {
        *self.free_gpu_bytes.get_or_init(self.host.machine.free_gpu_bytes)
    }
}
