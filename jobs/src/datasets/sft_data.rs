//! SFT's data once it has been read: the tokenised samples, and what is known about them.

use arc_data::files::Fingerprint;
use arc_envs::TrainedTasks;
use arc_model::{Flops, ModelConfig};
use arc_settings::Config;
use arc_trainer::Sample;
use serde_json::{Value, json};

use super::batches::{Batches, DatasetShare};
use crate::curation::Audit;

pub(crate) struct SftData {
    /// Sorted by dataset.
    pub(crate) training: Vec<Sample>,
    /// Each dataset's part of `training`.
    pub(super) shares: Vec<DatasetShare>,
    pub(crate) validation: Vec<Sample>,
    pub(crate) audit: Audit,
    /// The tasks of the traces, as far as they are known.
    pub(crate) tasks: TrainedTasks,
}

impl SftData {
    /// The number of samples in an epoch, after the datasets' weights are applied.
    pub(crate) fn epoch_length(&self) -> usize {
        self.shares.iter().map(|share| share.per_epoch).sum()
    }

    pub(crate) fn batches(&self, config: &Config, shape: &ModelConfig) -> Batches<'_> {
        // The adapter is left out of the FLOPs, so that the order does not depend on its rank.
        let flops = Flops::new(shape, None);
        Batches::new(&self.training, &self.shares, &config.sft, config.run.seed, flops)
    }

    /// A description of the training data, which must be unchanged for a stage to be resumed.
    pub(crate) fn inputs(&self) -> Value {
        let fingerprint = Fingerprint::of(self.training.iter().map(bytes_of));
        let per_epoch: Vec<usize> = self.shares.iter().map(|share| share.per_epoch).collect();
        json!({"data": fingerprint, "samples per epoch": per_epoch})
    }

    /// One line that tells the user what is trained on, and what is not.
    pub(crate) fn summary(&self) -> String {
        let audit = &self.audit;
        let mut parts =
            vec![format!("{} traces, {} trained tokens", audit.kept, audit.trained_tokens)];
        for (reason, count) in &audit.dropped {
            parts.push(format!("{count} dropped ({reason})"));
        }
        for (note, count) in &audit.notes {
            parts.push(format!("{count} {note}"));
        }
        if audit.cut > 0 {
            parts.push(format!("{} cut", audit.cut));
        }
        if !self.validation.is_empty() {
            parts.push(format!("{} held out for validation", self.validation.len()));
        }

        let is_weighted = self.shares.iter().any(|share| share.per_epoch != share.samples.len());
        if is_weighted {
            let counts: Vec<String> =
                self.shares.iter().map(|share| share.per_epoch.to_string()).collect();
            parts.push(format!("an epoch takes {} from the datasets", counts.join(" + ")));
        }
        parts.join("; ")
    }
}

/// Each token's id and loss weight, for a fingerprint.
fn bytes_of(sample: &Sample) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(8 * sample.ids.len());
    for (id, weight) in sample.ids.iter().zip(&sample.weights) {
        bytes.extend_from_slice(&id.to_le_bytes());
        bytes.extend_from_slice(&weight.to_le_bytes());
    }
    bytes
}
