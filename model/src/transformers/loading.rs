//! Describes, loads and merges a model through transformers.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;
use tch::Device;

use super::backbone::TransformersModel;
use super::outline::Outline;
use super::python::{NewBackbone, adapter_arguments};
use crate::adapter::Adapter;
use crate::config::ModelConfig;
use crate::decoder::Decoder;
use crate::head::Head;
use crate::runtime::{Precision, Runtime, dtype_name};

/// What loading a model has found out.
#[derive(Deserialize)]
pub struct Loaded {
    /// The bytes of the weights that this process holds.
    pub held_bytes: u64,
    /// Each warning names something that will be slow.
    pub warnings: Vec<String>,
    /// The cap on the logits, if the model has one.
    pub(crate) soft_cap: Option<f64>,
}

impl ModelConfig {
    /// The config of the folder's model on the transformers backend, with adapters on the layers
    /// that `targets` names. The folder need not have the weights yet.
    pub fn for_transformers(
        folder: &Path,
        targets: &[String],
        new_backbone: NewBackbone,
    ) -> Result<Self> {
        // An architecture that both backends have gets the same sizes and adapter layout on both.
        let is_foreign = Self::why_not_native(folder)?.is_some();
        let native_config =
            if is_foreign { None } else { Some(Self::load(folder)?.with_targets(targets)?) };

        let arguments = json!({"folder": folder, "targets": targets});
        let (_, description) = new_backbone()?.call("describe", &[], arguments)?;
        let outline = Outline { is_foreign, ..Outline::deserialize(&description)? };

        let config = match native_config {
            Some(config) => config,
            None => Self::deserialize(&description["config"])?,
        };
        Ok(Self { outline: Some(Arc::new(outline)), ..config })
    }

    /// As [`ModelConfig::merge`], for any architecture. It holds the whole model in memory.
    pub(crate) fn merge_with_transformers(
        &self,
        base: &Path,
        adapter: &Path,
        precision: Precision,
        out: &Path,
        new_backbone: NewBackbone,
    ) -> Result<f64> {
        let adapter = Adapter::read(adapter, self, Runtime::new(Precision::Fp32, None))?;

        let mut arguments = adapter_arguments(&adapter);
        arguments["folder"] = json!(base);
        arguments["out"] = json!(out);
        arguments["dtype"] = json!(dtype_name(precision.kind_on_disk()));

        let (_, surviving_share) = new_backbone()?.call("merge", &[adapter.values()], arguments)?;
        Ok(serde_json::from_value(surviving_share)?)
    }
}

impl Decoder {
    /// Loads a model whose config comes from [`ModelConfig::for_transformers`]. If the config is
    /// sharded, all ranks must call this at once.
    pub(crate) fn load_with_transformers(
        folder: &Path,
        config: ModelConfig,
        runtime: Runtime,
        new_backbone: NewBackbone,
    ) -> Result<(Self, Loaded)> {
        let python = new_backbone()?;
        let is_sharded = config.shards.is_some();
        let device = match runtime.device {
            Device::Cuda(index) => format!("cuda:{index}"),
            _ => "cpu".to_owned(),
        };

        let arguments = json!({
            "folder": folder,
            "dtype": dtype_name(runtime.kind),
            "device": device,
            "sharded": is_sharded,
        });
        let (head_tensors, report) = python.call("load", &[], arguments)?;
        let loaded = Loaded::deserialize(report)?;

        // Python gives the output layer's weight, and then its bias if it has one.
        let mut head_tensors = head_tensors.into_iter();
        let weight = head_tensors.next().context("the model has no output layer")?;
        let mut head = Head::new(weight, runtime);
        head.bias = head_tensors.next();
        head.soft_cap = loaded.soft_cap;

        let backbone = Box::new(TransformersModel { python, runtime, is_sharded });
        Ok((Self { config, runtime, backbone, head }, loaded))
    }
}
