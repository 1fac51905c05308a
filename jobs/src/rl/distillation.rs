//! On-policy distillation: a teacher scores the tokens that the student has sampled.
//!
//! A token's advantage is the teacher's log-probability of it minus the student's. The policy gradient
//! with that advantage is the gradient of the reverse KL divergence at each position.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_model::{Adapter, Decoder};
use arc_rollout::servers::{ScoringEndpoint, ScoringServer};
use arc_trainer::Sample;
use arc_trainer::ranks::{RankModels, WorkerGroup};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::job::Job;
use crate::teacher_model::TeacherModel;

/// A teacher that has passed every check for which no model is loaded.
pub(super) enum CheckedTeacher {
    /// The folder of its adapter on the student's weights. With `None`, it is those weights alone.
    Adapter(Option<PathBuf>),
    Separate,
    Server(Box<ScoringServer>),
}

/// A teacher that is ready to score.
pub(super) enum Teacher<'a> {
    Adapter(Option<Box<Adapter>>),
    Separate(&'a Decoder),
    Server { server: &'a ScoringServer, concurrency: usize },
}

impl CheckedTeacher {
    /// `None` if the job has no teacher.
    pub(super) fn of(job: &Job) -> Result<Option<Self>> {
        let checked = match &job.teacher {
            None => return Ok(None),
            Some(TeacherModel::Checkpoint(name)) => {
                Self::Adapter(find_adapter(job, name).context("`rl.distill.model`")?)
            }
            Some(TeacherModel::Separate(_)) => Self::Separate,
            Some(TeacherModel::Server) => Self::Server(Box::new(connect(job)?)),
        };
        Ok(Some(checked))
    }

    pub(super) fn load<'a>(&'a self, job: &Job, models: &'a RankModels) -> Result<Teacher<'a>> {
        Ok(match self {
            Self::Adapter(folder) => {
                let load = |folder: &PathBuf| Adapter::load(folder, &models.student).map(Box::new);
                Teacher::Adapter(folder.as_ref().map(load).transpose()?)
            }
            Self::Separate => {
                Teacher::Separate(models.teacher.as_ref().context("the teacher is not loaded")?)
            }
            Self::Server(server) => {
                Teacher::Server { server, concurrency: job.config.rl.distill.concurrency }
            }
        })
    }
}

fn find_adapter(job: &Job, name: &str) -> Result<Option<PathBuf>> {
    let run = job.run_folder();
    let folder = run.find_adapter(name)?;
    run.check_finished(name)?;
    if let Some(folder) = &folder {
        run.open_adapter(folder)?;
    }
    Ok(folder)
}

fn connect(job: &Job) -> Result<ScoringServer> {
    let settings = &job.config.rl.distill;
    let endpoint = ScoringEndpoint {
        url: settings.url.as_deref().unwrap_or_default(),
        model: settings.model.as_deref(),
        key_variable: settings.key_variable.as_deref(),
        timeout: Duration::from_secs_f64(settings.timeout_seconds),
        retries: settings.retries,
    };
    let server = ScoringServer::connect(&endpoint, &job.cancellation)?;
    server.check(&job.model.format, job.budget.max_tokens)?;
    job.host.progress.note(format!("the teacher is {}, on a server", server.model()));
    Ok(server)
}

impl Teacher<'_> {
    /// The teacher's log-probabilities of each sample's targets.
    pub(super) fn logprobs(
        &self,
        workers: WorkerGroup,
        samples: &[Sample],
    ) -> Result<Vec<Vec<f32>>> {
        match self {
            Self::Adapter(adapter) => workers.logprobs(adapter.as_deref(), samples),
            Self::Separate(decoder) => workers.teacher_logprobs(decoder, samples),
            Self::Server { server, concurrency } => {
                let score = |sample: &Sample| {
                    let positions: Vec<usize> = sample.targets().collect();
                    server.logprobs(&sample.ids, &positions)
                };
                let threads = ThreadPoolBuilder::new().num_threads(*concurrency).build()?;
                let scored: Result<_> =
                    threads.install(|| samples.par_iter().with_max_len(1).map(score).collect());
                scored.context("the teacher's server could not score an episode")
            }
        }
    }
}

/// Adds `weight` times the teacher's advantage to each target of `samples`, whose `old_logprobs` must
/// be known. Returns the sum over all targets of the student's log-probability minus the teacher's.
pub(super) fn add_advantages(
    samples: &mut [Sample],
    teacher_logprobs: &[Vec<f32>],
    weight: f64,
) -> f64 {
    let mut kl_sum = 0.0;
    let reinforcements = samples.iter_mut().flat_map(|sample| &mut sample.reinforcement);
    for (reinforcement, teacher_logprobs) in reinforcements.zip(teacher_logprobs) {
        let student_logprobs = reinforcement.old_logprobs.iter().flatten();
        let gaps = teacher_logprobs
            .iter()
            .zip(student_logprobs)
            .map(|(teacher, student)| teacher - student);
        for (advantage, gap) in reinforcement.advantages.iter_mut().zip(gaps) {
            *advantage += weight as f32 * gap;
            kl_sum -= f64::from(gap);
        }
    }
    kl_sum
}
