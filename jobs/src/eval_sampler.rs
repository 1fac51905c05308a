//! A checkpoint or the teacher, sampled as `[eval]` says. One model serves all checkpoints.

use crate::hardware::Hardware;
use crate::loading::load_decoder;
use arc_data::files::failure;
use std::path::Path;

use anyhow::Result;
use arc_data::files::Fingerprint;
use arc_envs::EnvTask;
use arc_masking::ChatFamily;
use arc_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Decoder, Truncation};
use arc_runfolder::{Identity, RunFolder, TEACHER};
use arc_settings::{Config, EvalSettings, Purpose, SamplerChoice};
use serde_json::{Value, json};

use crate::environments::Environments;
use crate::inference::Inference;
use crate::inference::{begin_student, check_sampling, publish, read_adapter_file, serving_folder};
use crate::job::Job;
use crate::teachers::TeacherClients;
use crate::teachers::Teachers;

pub(crate) struct EvalSampler<'a> {
    pub(crate) job: &'a Job,
    pub(crate) settings: &'a EvalSettings,
    pub(crate) run: RunFolder<'a>,
    teachers: Teachers<'a>,

    pub(crate) environments: Environments<'a>,
    /// Started for the first episode that needs it.
    pub(crate) student: Option<Box<dyn Inference<'a> + 'a>>,
    /// Loaded with it, for test-time training.
    pub(crate) decoder: Option<Decoder>,
}

impl<'a> EvalSampler<'a> {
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

    /// Of all that decides an episode, but for its task, its cap and its number.
    pub(crate) fn fingerprint(&self, name: &str, adapter: Option<&Path>) -> Result<String> {
        let [teacher, escalation] = self.teachers.behaviours();
        let Config { harness, sandbox, .. } = &self.job.config;
        let model = if name == TEACHER { teacher } else { self.student_facts()? };
        let (version, budget) = (env!("CARGO_PKG_VERSION"), self.job.budget);
        let (limits, seed) = ([budget.max_tokens, budget.answer_tokens], self.run.seed());
        let settings = json!([version, model, escalation, harness.record(), limits, sandbox, seed]);
        let names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS];
        let files =
            adapter.iter().flat_map(|folder| names.map(|name| read_adapter_file(folder, name)));
        let contents = files.collect::<Result<Vec<_>>>()?;
        let facts = [settings].into_iter().chain(self.environments.facts());
        Ok(Fingerprint::of(
            contents.into_iter().chain(facts.map(|each| each.to_string().into_bytes())),
        ))
    }

    /// How the student's episodes are sampled, for people to read.
    pub(crate) fn description(&self) -> Value {
        let EvalSettings { temperature, top_k, top_p, min_p, sampler, .. } = *self.settings;
        let mut description = self.job.model.variation();
        for (key, value) in [
            ("sampler", json!(sampler)),
            ("temperature", json!(temperature)),
            ("top_k", json!(top_k)),
            ("top_p", json!(top_p)),
            ("min_p", json!(min_p)),
            ("max_tokens", json!(self.job.budget.max_tokens)),
        ] {
            description[key] = value;
        }
        description
    }

    /// Samples from now on with that checkpoint, which must still have the fingerprint `policy`.
    /// A teacher's replies are kept in `folder`.
    pub(crate) fn prepare(
        &mut self,
        name: &str,
        adapter: Option<&Path>,
        policy: &str,
        folder: &Path,
    ) -> Result<TeacherClients<'a>> {
        let Self { job, run, .. } = *self;
        let preambles = self.environments.preambles();
        if let Some(folder) = adapter {
            run.compare_prompts(folder, &Identity::read(folder)?, preambles);
        }
        if name == TEACHER {
            check_sampling(job, Purpose::TeacherEval)?;
        } else {
            let student = self.student.take().map_or_else(|| self.start(adapter), Ok)?;
            publish(&mut **self.student.insert(student), run, adapter)?;
        }
        let is_same = self.fingerprint(name, adapter)? == policy;
        if !is_same {
            return Err(failure(
                format!("{name} changed while it was being read"),
                "run the command again",
            ));
        }
        let clients = self.teachers.connect(name == TEACHER, folder, &|_| true)?;
        clients.probe().map(|()| clients)
    }

    fn start(&mut self, adapter: Option<&Path>) -> Result<Box<dyn Inference<'a> + 'a>> {
        let (starting, config) = (begin_student(self.job, adapter)?, &self.job.config);
        if config.trains_at_test_time() {
            self.decoder = Some(load_decoder(self.job, !config.samples_on_servers(Purpose::Eval))?);
        }
        starting.finish(self.decoder.as_ref(), serving_folder(self.run))
    }

    /// A setting that has its default adds nothing, so that stored results still count.
    fn student_facts(&self) -> Result<Value> {
        let (base, settings) = (&self.job.model, self.settings);
        let sampler = match settings.sampler {
            SamplerChoice::Builtin => json!(Hardware::of(self.job).runtime().bytes_per_number()),
            // Earlier releases checked no server's model, so what they stored is played again.
            other => {
                let servers = &self.job.config.servers;
                json!([other, servers.api, base.settings.dtype, servers.allow_different])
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
        Ok(facts.into())
    }
}
