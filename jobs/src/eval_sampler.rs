//! Samples from a checkpoint or from the teacher, with the settings of `[eval]`.
//!
//! `eval`, `play` and `submit` share it. The base model is loaded once, and each checkpoint only
//! swaps in its adapter.

use std::path::Path;

use anyhow::Result;
use arc_data::files::{Fingerprint, failure};
use arc_envs::EnvTask;
use arc_masking::ChatFamily;
use arc_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CacheDtype, Decoder, Truncation};
use arc_runfolder::{Identity, RunFolder, TEACHER};
use arc_settings::{Config, EvalSettings, Purpose, SamplerChoice};
use serde_json::{Value, json};

use crate::environments::Environments;
use crate::hardware::Hardware;
use crate::inference::{
    Inference, begin_student, check_sampling, publish, read_adapter_file, serving_folder,
};
use crate::job::Job;
use crate::loading::load_decoder;
use crate::teachers::{TeacherClients, Teachers};

pub(crate) struct EvalSampler<'a> {
    pub(crate) job: &'a Job,
    pub(crate) settings: &'a EvalSettings,
    pub(crate) run: RunFolder<'a>,
    teachers: Teachers<'a>,
    pub(crate) environments: Environments<'a>,
    /// The built-in sampler or the servers. Started by the first [`EvalSampler::prepare`] for a
    /// checkpoint other than the teacher.
    pub(crate) student: Option<Box<dyn Inference<'a> + 'a>>,
    /// The model for test-time training. Loaded together with `student`, if the config needs it.
    pub(crate) decoder: Option<Decoder>,
}

impl<'a> EvalSampler<'a> {
    /// Loads the environments of `tasks`, but no model yet.
    pub(crate) fn new<'t>(
        job: &'a Job,
        tasks: impl IntoIterator<Item = &'t EnvTask>,
    ) -> Result<Self> {
        Ok(Self {
            job,
            settings: &job.config.eval,
            run: job.run_folder(),
            teachers: Teachers::of(job),
            environments: Environments::load(job, tasks)?,
            student: None,
            decoder: None,
        })
    }

    /// The fingerprint of a policy: of everything that decides an episode, except for the task, the
    /// cap on tool calls and the sample's number. Stored episodes are reused only under the same
    /// fingerprint.
    pub(crate) fn fingerprint(&self, name: &str, adapter: Option<&Path>) -> Result<String> {
        let Config { harness, sandbox, .. } = &self.job.config;
        let version = env!("CARGO_PKG_VERSION");
        let [teacher, escalation] = self.teachers.behaviours();
        let model = if name == TEACHER { teacher } else { self.student_facts()? };
        let limits = [self.job.budget.max_tokens, self.job.budget.answer_tokens];
        let seed = self.run.seed();
        let settings = json!([version, model, escalation, harness.record(), limits, sandbox, seed]);

        let mut parts: Vec<Vec<u8>> = Vec::new();
        if let Some(folder) = adapter {
            parts.push(read_adapter_file(folder, ADAPTER_CONFIG)?);
            parts.push(read_adapter_file(folder, ADAPTER_WEIGHTS)?);
        }
        parts.push(settings.to_string().into_bytes());
        if let Some(facts) = self.environments.facts() {
            parts.push(facts.to_string().into_bytes());
        }
        Ok(Fingerprint::of(parts))
    }

    /// Fails unless the checkpoint still has the fingerprint `policy`. Training may publish another
    /// adapter under the same name at any time.
    pub(crate) fn check_unchanged(
        &self,
        name: &str,
        adapter: Option<&Path>,
        policy: &str,
    ) -> Result<()> {
        if self.fingerprint(name, adapter)? != policy {
            let message = format!("{name} changed while it was being read");
            return Err(failure(message, "run the command again"));
        }
        Ok(())
    }

    /// How the student's episodes are sampled, for people to read.
    pub(crate) fn description(&self) -> Value {
        let settings = self.settings;
        let mut description = self.job.model.variation();
        description["sampler"] = json!(settings.sampler);
        description["temperature"] = json!(settings.temperature);
        description["top_k"] = json!(settings.top_k);
        description["top_p"] = json!(settings.top_p);
        description["min_p"] = json!(settings.min_p);
        description["max_tokens"] = json!(self.job.budget.max_tokens);
        description["cache_dtype"] = json!(self.job.config.sampler.cache_dtype);
        description
    }

    /// Switches to the checkpoint `name`, which must still have the fingerprint `policy`. Returns the
    /// clients of the teacher and the escalation model, which keep their replies in `folder`.
    pub(crate) fn prepare(
        &mut self,
        name: &str,
        adapter: Option<&Path>,
        policy: &str,
        folder: &Path,
    ) -> Result<TeacherClients<'a>> {
        if let Some(adapter) = adapter {
            let identity = Identity::read(adapter)?;
            self.run.compare_prompts(adapter, &identity, self.environments.preambles());
        }

        let teacher_plays = name == TEACHER;
        if teacher_plays {
            check_sampling(self.job, Purpose::TeacherEval)?;
        } else {
            let student = match self.student.take() {
                Some(student) => student,
                None => self.start_student(adapter)?,
            };
            let student = self.student.insert(student);
            publish(&mut **student, self.run, adapter)?;
        }
        self.check_unchanged(name, adapter, policy)?;

        let clients = self.teachers.connect(teacher_plays, folder, &|_| true)?;
        clients.probe()?;
        Ok(clients)
    }

    fn start_student(&mut self, adapter: Option<&Path>) -> Result<Box<dyn Inference<'a> + 'a>> {
        let config = &self.job.config;
        let starting = begin_student(self.job, adapter)?;
        if config.trains_at_test_time() {
            let also_samples = !config.samples_on_servers(Purpose::Eval);
            self.decoder = Some(load_decoder(self.job, also_samples)?);
        }
        starting.finish(self.decoder.as_ref(), serving_folder(self.run))
    }

    /// The student's part of the fingerprint. The truncation, the chat format and the cache's dtype
    /// are left out while they have their defaults, so that episodes which were stored without them
    /// still count.
    fn student_facts(&self) -> Result<Value> {
        let base = &self.job.model;
        let settings = self.settings;
        let sampler = match settings.sampler {
            SamplerChoice::Builtin => json!(Hardware::of(self.job).runtime().bytes_per_number()),
            // Episodes that were stored without a check of the server's model have another
            // fingerprint than this, and so are played again.
            choice => {
                let servers = &self.job.config.servers;
                json!([choice, servers.api, base.settings.dtype, servers.allow_different])
            }
        };

        let mut facts = vec![
            json!(self.run.model_id()?),
            base.variation(),
            sampler,
            json!(settings.temperature),
        ];
        if settings.truncation() != Truncation::default() && settings.temperature > 0.0 {
            facts.push(json!(settings.truncation()));
        }
        if base.format.family() != ChatFamily::Qwen3 {
            facts.push(json!(base.format.family()));
        }
        let cache_dtype = self.job.config.sampler.cache_dtype;
        if cache_dtype != CacheDtype::Auto {
            facts.push(json!(cache_dtype));
        }
        Ok(facts.into())
    }
}
