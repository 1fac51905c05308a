//! Checks a config and its data, and says what they amount to. It needs no weights.
//!
//! `hours.rs` estimates each stage's time in closed form, and `simulation` plays RL out step by step.
//! Both assume the episodes of `episodes.rs`, and turn work into time by `costs.rs`.

mod advice;
mod costs;
mod episodes;
mod hours;
mod placement;
mod rl_setup;
mod rl_time;
mod sampling_time;
mod sandboxes;
mod sft_time;
mod simulation;
mod split;
mod workload;

use anyhow::{Context, Result};
use arc_envs::{EnvConfig, EnvTask};
use arc_masking::ChatFamily;
use arc_model::Footprint;
use arc_settings::Purpose;
use serde::Serialize;

use self::costs::DeviceSpeed;
pub use self::episodes::DEFAULT_SPREAD;
use self::hours::Estimator;
pub use self::hours::StageHours;
pub use self::placement::Placement;
pub use self::sandboxes::SandboxPlan;
pub use self::simulation::SimulatedRl;
use self::simulation::simulate;
pub use self::split::quickest_trainers;
use self::workload::{PlannedWork, TaskPlan};
use crate::curation::Audit;
use crate::datasets::{Datasets, SftData};
use crate::eval::check_stage_evaluations;
use crate::hardware::{Hardware, Peak};
use crate::inference::{Servers, check_cache_dtype};
use crate::job::Job;
use crate::rl::load_shaper;
use crate::teacher_model::TeacherModel;

#[derive(Clone, Debug, Serialize)]
pub struct RunPlan {
    pub parameters: u64,
    /// `native` or `transformers`.
    pub backend: &'static str,
    pub backend_reason: String,
    pub chat_format: ChatFamily,
    /// The number type and the device.
    pub runtime: String,
    pub weights_bytes: u64,
    /// The longest context.
    pub episode_tokens: usize,
    /// How many episodes of that length the built-in sampler's cache holds at once.
    pub episodes_at_once: usize,
    pub cache_bytes: u64,
    pub cache_tokens: usize,
    /// How many it plays at once while they are short enough.
    pub max_episodes: usize,
    /// The memory of one device.
    pub device_bytes: u64,
    /// The most that each kind of work will take of it.
    pub peaks: Vec<Peak>,
    pub gpus: Placement,
    pub time: TimePlan,
    /// `None` if RL's episodes run no code.
    pub sandboxes: Option<SandboxPlan>,
    /// `None` unless a simulation was asked for.
    pub simulated_rl: Option<SimulatedRl>,
    pub tasks: Vec<TaskPlan>,
    /// `None` while `distill` has still to write the traces.
    pub sft: Option<SftPlan>,
}

/// What the user may choose about the estimates of time.
#[derive(Clone, Copy)]
pub struct TimeOptions {
    /// The standard deviation of the logarithm of an episode's length.
    pub spread: f64,
    /// If set, RL is also simulated, and each simulated token stands for this many real ones.
    pub simulation_stride: Option<usize>,
}

#[derive(Clone, Debug, Serialize)]
pub struct TimePlan {
    /// One device's FLOP/s.
    pub peak_flops: f64,
    /// One device's memory bandwidth, in bytes per second.
    pub bandwidth: f64,
    /// Where those two figures come from, and the assumptions that hold for every stage.
    pub assumes: String,
    /// `distill`, `sft`, `rl` and `eval`.
    pub stages: Vec<StageHours>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SftPlan {
    /// The longest trace that is kept whole.
    pub max_tokens: usize,
    /// The share of all records that fit whole and end in an answer.
    pub fits_and_answers: f64,
    pub steps: u64,
    pub held_out: usize,
    pub audit: Audit,
}

/// Reads and checks all that the config names. It trains and writes nothing.
pub fn plan(job: &Job, options: TimeOptions) -> Result<RunPlan> {
    let config = &job.config;
    check_starting_adapters(job)?;
    load_shaper(job)?;
    check_hints(job)?;
    Servers::new(job, Purpose::Rl).check_plan()?;
    check_cache_dtype(job, Purpose::Rl)?;
    for stage in ["sft", "rl"] {
        let gpus = Hardware::of(job).placement();
        check_stage_evaluations(job, stage, if stage == "rl" { gpus.rl } else { gpus.sft })?;
    }

    let data = read_sft_data(job)?;
    let work = PlannedWork::load(job, data.as_ref(), options.spread)?;
    let hardware = Hardware::of(job);
    let speed = DeviceSpeed::of(hardware);
    let estimator = Estimator { hardware, gpus: hardware.placement(), speed, work: &work };

    let rl_setup = estimator.rl_setup();
    let runs_code = config.all_envs().iter().any(EnvConfig::needs_sandbox);
    let simulated_rl =
        options.simulation_stride.map(|stride| simulate(&rl_setup, work.held_out_tasks, stride));

    let footprint = Footprint { config: hardware.shape, runtime: hardware.runtime() };
    let purpose = hardware.planned_sampling();
    let sampling = hardware.for_sampling(purpose);
    let cache_tokens = sampling.sampler_memory(purpose, None)?.cache_tokens;
    Ok(RunPlan {
        parameters: hardware.shape.parameters(),
        backend: job.model.backend(),
        backend_reason: job.model.backend_reason.clone(),
        chat_format: job.model.format.family(),
        runtime: hardware.runtime().to_string(),
        weights_bytes: footprint.weights(),
        episode_tokens: job.budget.max_tokens,
        episodes_at_once: sampling.episodes_at_once(purpose, job.budget.max_tokens),
        cache_bytes: footprint.cache(cache_tokens),
        cache_tokens,
        max_episodes: config.sampler.max_episodes,
        device_bytes: job.host.device.memory_bytes,
        peaks: hardware.peaks(data.as_ref()),
        gpus: estimator.gpus,
        time: plan_time(estimator, options.spread),
        sandboxes: (runs_code && work.rl.plan.tasks > 0).then(|| rl_setup.sandboxes()),
        simulated_rl: simulated_rl.transpose()?,
        tasks: [&work.distill, &work.rl, &work.eval].map(|stage| stage.plan.clone()).into(),
        sft: data.map(|data| plan_sft(job, data)),
    })
}

/// Checks the `start_from` of each stage that has not begun, and a teacher that is an adapter.
fn check_starting_adapters(job: &Job) -> Result<()> {
    let run = job.run_folder();
    let check = |name: &str, key: &str| {
        let is_still_to_come =
            key != "sft.start_from" && (name == "sft" || name.starts_with("sft/step-"));
        if is_still_to_come {
            return Ok(());
        }
        let adapter = run.find_adapter(name).with_context(|| format!("`{key}`"))?;
        adapter.map_or(Ok(()), |folder| run.check_adapter_for_plan(&folder))
    };

    for stage in ["rl", "sft"] {
        if !run.has_begun(stage) {
            check(job.config.start_of(stage), &format!("{stage}.start_from"))?;
        }
    }
    if let Some(TeacherModel::Checkpoint(name)) = &job.teacher {
        check(name, "rl.distill.model")?;
    }
    Ok(())
}

/// Reads the solutions of `rl.hints`, unless `distill` has still to write them.
fn check_hints(job: &Job) -> Result<()> {
    let files = &job.config.rl.hints.traces;
    let distilled = job.config.distill_out();
    if files.is_empty() || (files.contains(&distilled) && !distilled.exists()) {
        return Ok(());
    }
    let datasets = Datasets::of(job);
    let listed = datasets.training_tasks("rl")?;
    let tasks: Vec<EnvTask> = listed.into_iter().map(|(_, task)| task).collect();
    datasets.solutions(&tasks).map(drop)
}

fn plan_time(estimator: Estimator, spread: f64) -> TimePlan {
    let Estimator { hardware, speed, .. } = estimator;
    let without_teacher = Estimator { hardware: hardware.without_teacher(), ..estimator };
    TimePlan {
        peak_flops: speed.flops,
        bandwidth: speed.bandwidth,
        assumes: format!("{}; lengths are log-normal with σ = {spread}", speed.describe(hardware)),
        stages: vec![
            estimator.distill(),
            without_teacher.advised_sft(),
            estimator.advised_rl(),
            without_teacher.eval(),
        ],
    }
}

/// `None` while `distill` has still to write the traces.
fn read_sft_data(job: &Job) -> Result<Option<SftData>> {
    let distilled = job.config.distill_out();
    if !distilled.exists() && job.config.sft_data() == [distilled.into()] {
        return Ok(None);
    }
    let datasets = Datasets::of(job);
    datasets.sft_data(&datasets.reserved_tasks()?).map(Some)
}

fn plan_sft(job: &Job, data: SftData) -> SftPlan {
    let steps = job.config.sft.schedule(data.epoch_length()).steps;
    let SftData { validation, audit, .. } = data;
    SftPlan {
        max_tokens: Hardware::of(job).sft_max_tokens(),
        fits_and_answers: audit.answered as f64 / audit.records() as f64,
        steps,
        held_out: validation.len(),
        audit,
    }
}
