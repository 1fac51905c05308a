//! Records a stage's metrics. `metrics.jsonl` is the authoritative record. TensorBoard and Weights
//! & Biases get copies, if the config asks for them.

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

/// The metrics of one stage, with the ratings and the diagnosis that are derived from them.
pub(crate) struct Metrics<'a> {
    run: RunFolder<'a>,
    stage: &'static str,
    log: JsonLog,
    curves: Curves<'a>,
    pub(crate) ratings: Ratings,
    pub(crate) diagnosis: Diagnosis,
}

/// Reads a JSON Lines file, skipping any line that cannot be parsed. A missing file has no lines.
pub(crate) fn read_lines(path: &Path) -> Result<Vec<Value>> {
    if !path.exists() {
        return Ok(Vec::new());
    }
    Ok(read_records(path)?.filter_map(|line| line.parse_strict().ok()).collect())
}

impl<'a> Metrics<'a> {
    /// Opens the metrics of a stage that continues after `step`. Any later steps will be taken
    /// again, so their lines are removed.
    pub(crate) fn of_stage(run: RunFolder<'a>, stage: &'static str, step: u64) -> Result<Self> {
        let path = run.dir().join(stage).join(METRICS);
        // Opening the log sets aside any half-written lines. The handle is not kept, because the
        // file is about to be replaced.
        drop(run.open_log(&path)?);

        let mut kept = read_lines(&path)?;
        kept.retain(|line| line["step"].as_u64().is_some_and(|line_step| line_step <= step));
        write_file(&path, kept.iter().map(|line| format!("{line}\n")).collect::<String>())?;
        let log = JsonLog::open(&path)?;
        let curves = Curves::open(run, stage, Some(step + 1))?;

        let mut ratings = Ratings::default();
        let mut diagnosis = Diagnosis::default();
        for line in &kept {
            ratings.note(line);
            diagnosis.observe(line);
        }
        Ok(Self { run, stage, log, curves, ratings, diagnosis })
    }

    /// Stores one step's metrics, and warns of any new symptom.
    pub(crate) fn record(&mut self, line: &Value) -> Result<()> {
        self.log.append(line)?;
        self.ratings.note(line);
        for finding in self.diagnosis.observe(line) {
            self.run.progress.warn(finding.to_string());
        }

        let mut metrics = line.as_object().cloned().unwrap_or_default();
        let step = metrics.shift_remove("step").and_then(|step| step.as_u64()).unwrap_or(0);
        self.curves.add(self.stage, step, &metrics)
    }
}

/// Sends metrics to TensorBoard and to Weights & Biases, whichever the config enables.
pub struct Curves<'a> {
    run: RunFolder<'a>,
    tensorboard: Option<EventFile>,
    wandb: Option<Tracker>,
}

impl<'a> Curves<'a> {
    /// If `restart` is given, TensorBoard discards the points that were logged from that step on.
    pub fn open(run: RunFolder<'a>, stage: &str, restart: Option<u64>) -> Result<Self> {
        let config = run.config;
        let mut curves = Self { run, tensorboard: None, wandb: None };
        if config.tracking.wandb_project.is_some() {
            curves.wandb = Some((run.start_tracker)(config, stage)?);
        }
        if config.tracking.tensorboard {
            let folder = config.run.dir.join(stage).join("tensorboard");
            curves.tensorboard = Some(EventFile::create(&folder, restart)?);
        }
        Ok(curves)
    }

    /// Logs each numeric entry of `metrics` as `section/key`. If Weights & Biases fails, it is
    /// dropped with a warning, because the run matters more than its curves.
    pub fn add(&mut self, section: &str, step: u64, metrics: &Map<String, Value>) -> Result<()> {
        let mut numbers = metrics.clone();
        numbers.retain(|_, value| value.is_number());

        if let Some(log_to_wandb) = &mut self.wandb
            && let Err(error) = log_to_wandb(section, step, &numbers)
        {
            self.run.progress.warn(format!("Weights & Biases gets no more metrics: {error:#}"));
            self.wandb = None;
        }
        if let Some(tensorboard) = &mut self.tensorboard {
            let scalars = numbers.iter().map(|(key, value)| Scalar {
                tag: format!("{section}/{key}"),
                simple_value: value.as_f64().map(|value| value as f32),
            });
            tensorboard.add(step, scalars.collect())?;
        }
        Ok(())
    }
}
