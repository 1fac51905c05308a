//! How an evaluation is stored: as the checkpoint's `result.json`, and as a line of the run's
//! `eval/metrics.jsonl`. A result that is stored already is not written again.

use std::path::Path;

use anyhow::Result;
use arc_data::files::{Fingerprint, write_json};
use arc_runfolder::{RESULT, RunFolder, TEACHER, read_unless_damaged};
use arc_settings::EvalSettings;
use serde_json::{Value, json};

use super::report::Evaluation;
use super::scores::TaskResults;
use crate::eval_sampler::EvalSampler;

pub(super) struct ResultFile {
    /// The evaluation, with each task's scores and a description of the player.
    result: Value,
    /// The evaluation without those details.
    metrics_line: Value,
    is_complete: bool,
}

impl ResultFile {
    /// `policy` is the fingerprint that the episodes are stored under.
    pub(super) fn new(
        evaluation: &Evaluation,
        task_results: &TaskResults,
        sampler: &EvalSampler,
        policy: &str,
        adapter_sha256: Option<String>,
    ) -> Result<Self> {
        let job = sampler.job;
        let name = &evaluation.checkpoint;
        let mut metrics_line = json!(evaluation);
        let mut result = json!(evaluation);

        result["player"] = policy.into();
        result["model"] = job.model.name().into();
        result["seed"] = sampler.run.seed().into();
        result["adapter_sha256"] = adapter_sha256.into();
        result["harness"] = job.config.harness_record();
        // The fingerprint without the adapter, which a result must share with the base's result for
        // the two to be comparable.
        result["settings"] = sampler.fingerprint(name, None)?.into();

        if name == TEACHER {
            let teacher = json!(job.config.teacher_name());
            result["student"] = result["model"].take();
            result["model"] = teacher.clone();
            metrics_line["model"] = teacher;
        } else {
            result["sampling"] = sampler.description();
        }
        for index in 0..evaluation.sets.len() {
            result["sets"][index]["task_scores"] = task_results.scores_by_task(index);
        }

        let method = method_fingerprint(evaluation, policy, sampler.settings);
        result["method"] = method.clone().into();
        metrics_line["method"] = method.into();
        Ok(Self { result, metrics_line, is_complete: evaluation.complete })
    }

    /// Whether `folder` holds a result of the same adapter, scored in the same way. A field that an
    /// older result lacks counts as equal.
    pub(super) fn is_stored_in(&self, folder: &Path) -> Result<bool> {
        let Ok(stored) = read_unless_damaged::<Value>(&folder.join(RESULT))? else {
            return Ok(false);
        };
        let has_same_method = stored["method"] == self.result["method"];
        let is_as_complete =
            stored["complete"].as_bool().is_none_or(|complete| complete == self.is_complete);
        let has_same_weights =
            stored.get("adapter_sha256").is_none_or(|hash| *hash == self.result["adapter_sha256"]);
        Ok(has_same_method && is_as_complete && has_same_weights)
    }

    pub(super) fn store(&self, run: RunFolder, folder: &Path) -> Result<()> {
        run.open_log(&run.dir().join("eval/metrics.jsonl"))?.append(&self.metrics_line)?;
        write_json(&folder.join(RESULT), &self.result)
    }
}

/// A fingerprint of how the scores came about: the policy, the sets, the number of samples, the
/// choice of attempts, the number of failed episodes, and the strategies' results.
fn method_fingerprint(evaluation: &Evaluation, policy: &str, settings: &EvalSettings) -> String {
    let sets: Vec<_> =
        evaluation.sets.iter().map(|set| (&set.fingerprint, set.max_calls)).collect();
    let failed = evaluation.scores.failed;
    let mut parts = vec![json!([policy, sets, settings.samples, settings.attempts, failed])];
    for strategy in evaluation.sets.iter().flat_map(|set| &set.strategies) {
        parts.push(json!(strategy));
    }
    Fingerprint::of(parts.iter().map(Value::to_string))
}
