//! Where a run's figures go: `metrics.jsonl`, which is the record, and the tools that draw curves.

use std::path::Path;

use anyhow::Result;
use arc_data::files::{JsonLog, read_records, write_file};
use serde_json::{Map, Value};

use crate::diagnosis::Diagnosis;
use crate::folder::RunFolder;
use crate::layout::METRICS;
use crate::ratings::Ratings;
use crate::tensorboard::{EventFile, Scalar};
use crate::tracker::Tracker;

pub(crate) struct Metrics<'a> {
    run: RunFolder<'a>,
    stage: &'static str,
    log: JsonLog,
    curves: Curves<'a>,
    pub(crate) ratings: Ratings,
    pub(crate) diagnosis: Diagnosis,
}

/// The lines of a log that are whole. One that does not exist has none.
pub(crate) fn read_lines(path: &Path) -> Result<Vec<Value>> {
    let records = path.exists().then(|| read_records(path)).transpose()?;
    Ok(records.into_iter().flatten().flat_map(|line| line.parse_strict()).collect())
}

impl<'a> Metrics<'a> {
    /// The steps after `step` will be taken again, so their lines are removed.
    pub(crate) fn of_stage(run: RunFolder<'a>, stage: &'static str, step: u64) -> Result<Self> {
        let path = run.dir().join(stage).join(METRICS);
        // The file is replaced below, so this handle serves only to set torn lines aside.
        drop(run.open_log(&path)?);
        let mut kept = read_lines(&path)?;
        kept.retain(|line| line["step"].as_u64().is_some_and(|own| own <= step));
        write_file(&path, kept.iter().map(|line| format!("{line}\n")).collect::<String>())?;
        let (log, curves) = (JsonLog::open(&path)?, Curves::open(run, stage, Some(step + 1))?);
        let (mut ratings, mut diagnosis) = (Ratings::default(), Diagnosis::default());
        for line in &kept {
            ratings.note(line);
            diagnosis.observe(line);
        }
        Ok(Self { run, stage, log, curves, ratings, diagnosis })
    }

    pub(crate) fn record(&mut self, line: &Value) -> Result<()> {
        self.log.append(line)?;
        self.ratings.note(line);
        for finding in self.diagnosis.observe(line) {
            self.run.progress.warn(finding.to_string());
        }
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
        let wandb = tracking.wandb_project.as_ref().map(|_| (run.start_tracker)(config, stage));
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
