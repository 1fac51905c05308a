//! A model with an adapter merged into its weights, written a shard at a time.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, ensure};
use arc_data::files::{read_json, write_json};
use serde_json::{Map, Value, json};
use tch::{Device, Kind, Tensor};

use crate::adapter::Adapter;
use crate::config::ModelConfig;
use crate::linear::Linear;
use crate::runtime::{Precision, Runtime};
use crate::weights::{SHARD_INDEX, TensorFiles, save_tensors};

const SHARD_BYTES: usize = 1 << 30;

impl ModelConfig {
    /// Writes the weights and `config.json` of the model in `base` into `out`, with the adapter
    /// added. A quantised base is written as it expands, since the adapter was trained on that.
    /// Returns the share of the update that survives the rounding: the change of the weights,
    /// projected on the update.
    pub fn merge(
        &self,
        base: &Path,
        adapter: &Path,
        precision: Precision,
        out: &Path,
    ) -> Result<f64> {
        ensure!(!self.is_foreign(), "only transformers can merge into this architecture");
        let exact = Runtime::new(Precision::Fp32, None);
        let (kind, dtype) = match precision {
            Precision::Fp32 => (Kind::Float, "float32"),
            Precision::Auto | Precision::Bf16 => (Kind::BFloat16, "bfloat16"),
        };
        let (files, adapter) = (TensorFiles::of_model(base)?, Adapter::read(adapter, self, exact)?);
        let low_rank: HashMap<String, Tensor> =
            adapter.matrices(adapter.values()).into_iter().collect();
        let (mut others, mut shards) = (files.shapes(), Shards::default());
        let mut kept = 0.0;
        let mut wanted = 0.0;
        for layer in (0..self.num_hidden_layers).map(|index| format!("model.layers.{index}")) {
            for (inputs, parts) in self.projections() {
                for part in parts {
                    let name = format!("{layer}.{}", part.0);
                    let of =
                        |half: &str| &low_rank[&format!("base_model.model.{name}.{half}.weight")];
                    let frozen =
                        Linear::load(&files, &layer, (inputs, &[part]), self.quantization, exact)?;
                    let frozen = frozen.matrix(exact.ops());
                    let mut merged = frozen.to_kind(kind);
                    if self.is_target(part.0) {
                        let update = (of("lora_B") * adapter.scale()).mm(of("lora_A"));
                        let before = merged.to_kind(Kind::Float);
                        merged = (frozen + &update).to_kind(kind);
                        let along = |x: &Tensor| (x * &update).sum(Kind::Double).double_value(&[]);
                        kept += along(&(merged.to_kind(Kind::Float) - before));
                        wanted += along(&update);
                    }
                    others.remove(&format!("{name}.weight"));
                    shards.add(format!("{name}.weight"), merged, out)?;
                }
            }
        }
        for (name, shape) in others {
            let mut tensor = Tensor::f_empty(shape, (kind, Device::Cpu))?;
            files.read_into(&name, &mut tensor)?;
            shards.add(name, tensor, out)?;
        }
        shards.finish(out)?;

        let mut config: Map<String, Value> = read_json(&base.join("config.json"))?;
        // transformers 4 reads the one, and 5 the other.
        config.extend(["torch_dtype", "dtype"].map(|key| (key.to_owned(), dtype.into())));
        // The inference servers go by this key alone.
        if self.tie_word_embeddings && !files.is_tied(self)? {
            config.insert("tie_word_embeddings".to_owned(), false.into());
        }
        config.extend(self.yarn_keys().into_iter().flatten());
        write_json(&out.join("config.json"), &config)?;
        Ok(if wanted > 0.0 { kept / wanted } else { 1.0 })
    }
}

#[derive(Default)]
struct Shards {
    waiting: Vec<(String, Tensor)>,
    waiting_bytes: usize,
    written: usize,
    total_bytes: usize,
    weight_map: Map<String, Value>,
}

impl Shards {
    fn add(&mut self, name: String, tensor: Tensor, folder: &Path) -> Result<()> {
        if self.waiting_bytes >= SHARD_BYTES {
            self.write(folder)?;
        }
        self.waiting_bytes += tensor.numel() * tensor.kind().elt_size_in_bytes();
        self.waiting.push((name, tensor));
        Ok(())
    }

    fn write(&mut self, folder: &Path) -> Result<()> {
        self.written += 1;
        let file = format!("model-{:05}.safetensors", self.written);
        save_tensors(&folder.join(&file), &self.waiting)?;
        self.weight_map.extend(self.waiting.drain(..).map(|(name, _)| (name, json!(file))));
        self.total_bytes += std::mem::take(&mut self.waiting_bytes);
        Ok(())
    }

    fn finish(mut self, folder: &Path) -> Result<()> {
        self.write(folder)?;
        let index =
            json!({"metadata": {"total_size": self.total_bytes}, "weight_map": self.weight_map});
        write_json(&folder.join(SHARD_INDEX), &index)
    }
}
