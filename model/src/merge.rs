//! Writes a model with an adapter merged into its weights. The model is never in memory as a whole:
//! it is read a tensor at a time, and written a shard at a time.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, ensure};
use arc_data::files::{read_json, write_json};
use serde_json::{Map, Value, json};
use tch::{Device, Kind, Tensor};

use crate::adapter::{Adapter, LORA_A, LORA_B};
use crate::config::ModelConfig;
use crate::linear::Linear;
use crate::projections::ProjectionGroup;
use crate::runtime::{Precision, Runtime, dtype_name};
use crate::weights::{SHARD_INDEX, TensorFiles, byte_size, save_tensors};

/// A shard is closed once it has this many bytes.
const SHARD_BYTES: usize = 1 << 30;

impl ModelConfig {
    /// Writes the weights and `config.json` of the model in `base` into `out`, with the adapter
    /// added. A quantised model is written with its dequantised weights, since the adapter was
    /// trained on those.
    ///
    /// Returns the share of the update that survives rounding to `precision`: the actual change of
    /// the weights, projected on the exact update.
    pub fn merge(
        &self,
        base: &Path,
        adapter: &Path,
        precision: Precision,
        out: &Path,
    ) -> Result<f64> {
        ensure!(!self.is_foreign(), "only transformers can merge into this architecture");
        let exact = Runtime::new(Precision::Fp32, None);
        let kind = precision.kind_on_disk();
        let files = TensorFiles::of_model(base)?;
        let adapter = Adapter::read(adapter, self, exact)?;

        let mut merger = Merger::new(&adapter, kind);
        let mut shards = ShardWriter::new(out);
        let mut unwritten = files.shapes();
        for index in 0..self.num_hidden_layers {
            let layer = format!("model.layers.{index}");
            for ProjectionGroup { inputs, parts } in self.projection_groups() {
                for part in parts {
                    let module = format!("{layer}.{}", part.name);
                    let alone = ProjectionGroup { inputs, parts: vec![part] };
                    let linear = Linear::load(&files, &layer, &alone, self.quantization, exact)?;
                    let frozen = linear.matrix(exact.ops());

                    let mut weight = frozen.to_kind(kind);
                    if self.is_target(part.name) {
                        merger.add_update(&module, frozen, &mut weight);
                    }
                    let name = format!("{module}.weight");
                    unwritten.remove(&name);
                    shards.add(name, weight)?;
                }
            }
        }

        // Embeddings, norms and biases have no update.
        for (name, shape) in unwritten {
            let mut tensor = Tensor::f_empty(shape, (kind, Device::Cpu))?;
            files.read_into(&name, &mut tensor)?;
            shards.add(name, tensor)?;
        }
        shards.finish()?;

        write_json(&out.join("config.json"), &self.merged_config_json(base, &files, kind)?)?;
        Ok(merger.surviving_share())
    }

    /// The base model's `config.json`, changed to describe the merged model.
    fn merged_config_json(
        &self,
        base: &Path,
        files: &TensorFiles,
        kind: Kind,
    ) -> Result<Map<String, Value>> {
        let mut config: Map<String, Value> = read_json(&base.join("config.json"))?;

        // transformers 4 reads `torch_dtype`, and transformers 5 reads `dtype`.
        for key in ["torch_dtype", "dtype"] {
            config.insert(key.to_owned(), dtype_name(kind).into());
        }
        // Inference servers go by this key alone, even if the checkpoint has two different tables.
        if self.tie_word_embeddings && !files.is_tied(self)? {
            config.insert("tie_word_embeddings".to_owned(), false.into());
        }
        if let Some(yarn_keys) = self.yarn_keys() {
            config.extend(yarn_keys);
        }
        Ok(config)
    }
}

/// Adds an adapter's updates to weights, and measures how much of them rounding leaves.
struct Merger {
    /// The adapter's matrices, by peft's names.
    matrices: HashMap<String, Tensor>,
    scale: f64,
    /// The dtype of the merged weights.
    kind: Kind,
    /// Over all weights so far, the dot product of the actual change with the exact update.
    kept: f64,
    /// Over all weights so far, the dot product of the exact update with itself.
    wanted: f64,
}

impl Merger {
    fn new(adapter: &Adapter, kind: Kind) -> Self {
        let matrices = adapter.matrices(adapter.values()).into_iter().collect();
        Self { matrices, scale: adapter.scale(), kind, kept: 0.0, wanted: 0.0 }
    }

    /// `frozen` is the module's weight in fp32, and `rounded` is the same weight in the merged
    /// dtype. This replaces `rounded` by the sum of `frozen` and the update, rounded once.
    fn add_update(&mut self, module: &str, frozen: Tensor, rounded: &mut Tensor) {
        let lora_a = &self.matrices[&format!("base_model.model.{module}.{LORA_A}")];
        let lora_b = &self.matrices[&format!("base_model.model.{module}.{LORA_B}")];
        let update = (lora_b * self.scale).mm(lora_a); // [outputs, inputs]

        let before = rounded.to_kind(Kind::Float);
        *rounded = (frozen + &update).to_kind(self.kind);

        let dot_update = |x: &Tensor| (x * &update).sum(Kind::Double).double_value(&[]);
        self.kept += dot_update(&(rounded.to_kind(Kind::Float) - before));
        self.wanted += dot_update(&update);
    }

    fn surviving_share(&self) -> f64 {
        if self.wanted > 0.0 { self.kept / self.wanted } else { 1.0 }
    }
}

/// Writes tensors into numbered safetensors files, and then their index.
struct ShardWriter<'a> {
    folder: &'a Path,
    /// The tensors of the next shard.
    pending: Vec<(String, Tensor)>,
    pending_bytes: usize,
    written_shards: usize,
    written_bytes: usize,
    /// The file name of each written tensor.
    weight_map: Map<String, Value>,
}

impl<'a> ShardWriter<'a> {
    fn new(folder: &'a Path) -> Self {
        Self {
            folder,
            pending: Vec::new(),
            pending_bytes: 0,
            written_shards: 0,
            written_bytes: 0,
            weight_map: Map::new(),
        }
    }

    fn add(&mut self, name: String, tensor: Tensor) -> Result<()> {
        if self.pending_bytes >= SHARD_BYTES {
            self.write_shard()?;
        }
        self.pending_bytes += byte_size(&tensor);
        self.pending.push((name, tensor));
        Ok(())
    }

    fn write_shard(&mut self) -> Result<()> {
        self.written_shards += 1;
        let file = format!("model-{:05}.safetensors", self.written_shards);
        save_tensors(&self.folder.join(&file), &self.pending)?;

        for (name, _) in self.pending.drain(..) {
            self.weight_map.insert(name, json!(file));
        }
        self.written_bytes += self.pending_bytes;
        self.pending_bytes = 0;
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        self.write_shard()?;
        let index = json!({
            "metadata": {"total_size": self.written_bytes},
            "weight_map": self.weight_map,
        });
        write_json(&self.folder.join(SHARD_INDEX), &index)
    }
}
