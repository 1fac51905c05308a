//! Where a run's figures go: `metrics.jsonl`, which is the record, and the tools that draw curves.

use anyhow::Result;
use arc_files::{JsonLog, read_records, write_file};
use arc_setup::Tracker;
use serde_json::{Map, Value};

use crate::checkpoints::Rewards;
use crate::folder::RunFolder;
use crate::tensorboard::{EventFile, Scalar};

pub(crate) struct Metrics<'a> {
    stage: &'static str,
    log: JsonLog,
    curves: Curves<'a>,
    pub(crate) rewards: Rewards,
    /// The last step with any reward.
    pub(crate) last_success: Option<u64>,
}

impl<'a> Metrics<'a> {
    /// The steps after `step` will be taken again, so their lines are removed.
    pub(crate) fn of_stage(run: RunFolder<'a>, stage: &'static str, step: u64) -> Result<Self> {
        let path = run.dir().join(stage).join("metrics.jsonl");
        // The file is replaced below, so this handle serves only to set torn lines aside.
        drop(run.open_log(&path)?);
        let is_kept = |line: &Value| line["step"].as_u64().is_some_and(|own| own <= step);
        let kept: Vec<Value> =
            read_records(&path)?.flat_map(|line| line.parse_strict()).filter(is_kept).collect();
        write_file(&path, kept.iter().map(|line| format!("{line}\n")).collect::<String>())?;
        let (log, curves) = (JsonLog::open(&path)?, Curves::open(run, stage, Some(step + 1))?);
        let mut metrics = Self { stage, log, curves, rewards: Rewards::new(), last_success: None };
        kept.iter().for_each(|line| metrics.note_reward(line));
        Ok(metrics)
    }

    fn note_reward(&mut self, line: &Value) {
        if let Some((step, reward)) = line["step"].as_u64().zip(line["reward"].as_f64()) {
            let played_by = step.saturating_sub(1 + line["staleness"].as_u64().unwrap_or(0));
            self.rewards.insert(played_by, reward);
            self.last_success = (reward > 0.0).then_some(step).or(self.last_success);
        }
    }

    pub(crate) fn record(&mut self, line: &Value) -> Result<()> {
        self.log.append(line)?;
        self.note_reward(line);
        let mut figures = line.as_object().cloned().unwrap_or_default();
        let step = figures.shift_remove("step").and_then(|step| step.as_u64()).unwrap_or(0);
        self.curves.add(self.stage, step, &figures)
    }
}

/// TensorBoard and Weights & Biases, as far as the config asks for them.
pub struct Curves<'a> {
    run: RunFolder<'a>,
    events: Option<EventFile>,
    wandb: Option<Tracker>,
}

impl<'a> Curves<'a> {
    /// `restart` is the step from which earlier points no longer count.
    pub fn open(run: RunFolder<'a>, stage: &str, restart: Option<u64>) -> Result<Self> {
        let (config, tracking) = (run.config, &run.config.tracking);
        let wandb = tracking.wandb_project.as_ref().map(|_| (run.plugins.wandb)(config, stage));
        let wandb = wandb.transpose()?;
        let folder = config.run.dir.join(stage).join("tensorboard");
        let events = tracking.tensorboard.then(|| EventFile::create(&folder, restart));
        Ok(Self { run, events: events.transpose()?, wandb })
    }

    /// A service that fails later is given up, as the run matters more than its curves.
    pub fn add(&mut self, section: &str, step: u64, all: &Map<String, Value>) -> Result<()> {
        let mut figures = all.clone();
        figures.retain(|_, value| value.is_number());
        if let Some(Err(error)) = self.wandb.as_mut().map(|log| log(section, step, &figures)) {
            self.run.progress.warn(format!("Weights & Biases gets no more metrics: {error:#}"));
            self.wandb = None;
        }
        let scalars = figures.iter().map(|(key, value)| Scalar {
            tag: format!("{section}/{key}"),
            simple_value: value.as_f64().map(|value| value as f32),
        });
        self.events.as_mut().map_or(Ok(()), |events| events.add(step, scalars.collect()))
    }
}
