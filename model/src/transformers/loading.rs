//! Describes, loads and merges a model through transformers.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;
use tch::{Device, Kind};

use super::backbone::Transformers;
use super::outline::Outline;
use super::python::{NewBackbone, description};
use crate::adapter::Adapter;
use crate::config::ModelConfig;
use crate::decoder::Decoder;
use crate::head::Head;
use crate::runtime::{Precision, Runtime};

/// What loading has found.
#[derive(Deserialize)]
pub struct Loaded {
    /// The bytes of the weights that this process holds.
    pub held_bytes: u64,
    /// Each names something that will be slow.
    pub warnings: Vec<String>,
    soft_cap: Option<f64>,
}

impl ModelConfig {
    /// The config of the folder's model on the transformers back end. It needs no weights.
    pub fn for_transformers(folder: &Path, targets: &[String], new: NewBackbone) -> Result<Self> {
        let is_foreign = Self::why_not_native(folder)?.is_some();
        let native =
            (!is_foreign).then(|| Self::load(folder)?.with_targets(targets)).transpose()?;
        let (_, found) =
            new()?.call("describe", &[], json!({"folder": folder, "targets": targets}))?;
        let outline = Some(Arc::new(Outline { is_foreign, ..Outline::deserialize(&found)? }));
        let sizes = native.map_or_else(|| Self::deserialize(&found["config"]), Ok)?;
        Ok(Self { outline, ..sizes })
    }

    /// As [`ModelConfig::merge`], for any architecture. It holds the whole model in memory.
    pub fn merge_with_transformers(
        &self,
        (base, adapter): (&Path, &Path),
        precision: Precision,
        out: &Path,
        new: NewBackbone,
    ) -> Result<f64> {
        let adapter = Adapter::read(adapter, self, Runtime::new(Precision::Fp32, None))?;
        let kind = if precision == Precision::Fp32 { Kind::Float } else { Kind::BFloat16 };
        let mut arguments = description(&adapter);
        (arguments["folder"], arguments["out"]) = (json!(base), json!(out));
        arguments["dtype"] = dtype(kind).into();
        let (_, kept) = new()?.call("merge", &[adapter.values()], arguments)?;
        Ok(serde_json::from_value(kept)?)
    }
}

impl Decoder {
    /// Loads the model of [`ModelConfig::for_transformers`]. If that is sharded, all ranks must
    /// do so at once.
    pub fn load_with_transformers(
        folder: &Path,
        config: ModelConfig,
        runtime: Runtime,
        new: NewBackbone,
    ) -> Result<(Self, Loaded)> {
        let device = match runtime.device {
            Device::Cuda(index) => format!("cuda:{index}"),
            _ => "cpu".to_owned(),
        };
        let (python, is_sharded) = (new()?, config.shards.is_some());
        let arguments = json!({
            "folder": folder, "dtype": dtype(runtime.kind), "device": device, "sharded": is_sharded,
        });
        let (tensors, found) = python.call("load", &[], arguments)?;
        let (loaded, mut tensors) = (Loaded::deserialize(found)?, tensors.into_iter());
        let mut head = Head::new(tensors.next().context("there is no output layer")?, runtime);
        (head.bias, head.soft_cap) = (tensors.next(), loaded.soft_cap);
        let backbone = Box::new(Transformers { python, runtime, is_sharded });
        Ok((Self { config, runtime, backbone, head }, loaded))
    }
}

fn dtype(kind: Kind) -> &'static str {
    if kind == Kind::Float { "float32" } else { "bfloat16" }
}
