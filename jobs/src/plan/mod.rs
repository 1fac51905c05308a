//! Checks a config and its data, and says what they amount to. It needs no weights.

mod hours;
mod placement;

use anyhow::{Context, Result};
use arc_envs::EnvTask;
use arc_masking::ChatFamily;
use arc_model::Footprint;
use arc_settings::Purpose;
use serde::Serialize;

use self::hours::TaskPlan;
pub use self::hours::TimePlan;
use crate::curation::{Audit, Spread};
use crate::datasets::{Datasets, SftData};
use crate::environments::Environments;
use crate::hardware::{Hardware, Peak};
use crate::inference::Servers;
use crate::job::Job;
use crate::rl::load_shaper;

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
    pub time: TimePlan,
    pub tasks: Vec<TaskPlan>,
    /// `None` while `distill` has still to write the traces.
    pub sft: Option<SftPlan>,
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
pub fn plan(job: &Job) -> Result<RunPlan> {
    let config = &job.config;
    check_starting_adapters(job)?;
    load_shaper(job)?;
    Servers::new(job, Purpose::Rl).check_plan()?;

    let stages = ["distill", "rl", "eval"].map(|stage| plan_tasks(job, stage));
    let tasks: Vec<TaskPlan> = stages.into_iter().collect::<Result<_>>()?;
    let data = read_sft_data(job)?;

    let hardware = Hardware::of(job);
    let footprint = Footprint { config: hardware.shape, runtime: hardware.runtime() };
    let purpose = hardware.planned_sampling();
    let cache_tokens = hardware.sampler_memory(purpose, None)?.cache_tokens;
    Ok(RunPlan {
        parameters: hardware.shape.parameters(),
        backend: job.model.backend(),
        backend_reason: job.model.backend_reason.clone(),
        chat_format: job.model.format.family(),
        runtime: hardware.runtime().to_string(),
        weights_bytes: footprint.weights(),
        episode_tokens: job.budget.max_tokens,
        episodes_at_once: hardware.episodes_at_once(purpose, job.budget.max_tokens),
        cache_bytes: footprint.cache(cache_tokens),
        cache_tokens,
        max_episodes: config.sampler.max_episodes,
        device_bytes: job.host.device.memory_bytes,
        peaks: hardware.peaks(data.as_ref()),
        time: hardware.plan_time(&tasks, data.as_ref().map_or(&[], |data| &data.training)),
        tasks,
        sft: data.map(|data| plan_sft(job, data)),
    })
}

/// Checks the `start_from` of each stage that has not begun.
fn check_starting_adapters(job: &Job) -> Result<()> {
    let run = job.run_folder();
    for stage in ["rl", "sft"] {
        let start = job.config.start_of(stage);
        let is_still_to_come = stage == "rl" && (start == "sft" || start.starts_with("sft/step-"));
        if is_still_to_come || run.has_begun(stage) {
            continue;
        }
        let adapter = run.find_adapter(start).with_context(|| format!("`{stage}.start_from`"))?;
        if let Some(folder) = adapter {
            run.check_adapter_for_plan(&folder)?;
        }
    }
    Ok(())
}

fn plan_tasks(job: &Job, stage: &'static str) -> Result<TaskPlan> {
    let datasets = Datasets::of(job);
    let tasks: Vec<EnvTask> = match stage {
        _ if job.config.tasks_of(stage).is_empty() => Vec::new(),
        "eval" => datasets.eval_tasks()?,
        _ => datasets.training_tasks(stage)?.into_iter().map(|(_, task)| task).collect(),
    };
    let lengths = Environments::load(job, &tasks)?.prompt_lengths(tasks.iter().collect())?;

    let mut plan =
        TaskPlan { stage, tasks: tasks.len(), playable: 0, prompt_tokens: Spread::default() };
    for length in lengths {
        plan.playable += usize::from(job.budget.admits(length));
        plan.prompt_tokens.add(length);
    }
    Ok(plan)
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
