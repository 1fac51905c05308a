//! safetensors files. Tensors are copied from the mapped file straight into their final place.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_files::{bad_input, read_json, write_file};
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use tch::{Device, Kind, Tensor};

/// The tensors of one or more safetensors files, by name.
pub struct TensorFiles {
    origin: PathBuf,
    shards: Vec<Shard>,
}

struct Shard {
    bytes: Mmap,
    data_start: usize,
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

impl TensorFiles {
    /// Opens one file.
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { origin: path.to_owned(), shards: vec![Shard::open(path)?] })
    }

    /// Opens the weights in a model's folder, whether they are sharded or not.
    pub(crate) fn of_model(folder: &Path) -> Result<Self> {
        let (single, index) =
            (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
        if single.exists() {
            return Self::open(&single);
        }
        if !index.exists() {
            let message = format!("{} has no weights", folder.display());
            return Err(bad_input(
                message,
                "it needs model.safetensors, or shards and their index",
            ));
        }
        let names: BTreeSet<String> =
            read_json::<Index>(&index)?.weight_map.into_values().collect();
        let shards = names.iter().map(|name| Shard::open(&folder.join(name)));
        Ok(Self { origin: folder.to_owned(), shards: shards.collect::<Result<_>>()? })
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = String> {
        self.shards.iter().flat_map(|shard| shard.metadata.offset_keys())
    }

    /// Copies a tensor into `target`, which sets the device, number type and expected shape.
    pub fn read_into(&self, name: &str, target: &mut Tensor) -> Result<()> {
        let fault = |cause: String| {
            let message = format!("{}: the tensor {name} {cause}", self.origin.display());
            bad_input(message, "the weights must belong to the configured model")
        };
        let found = self.shards.iter().find_map(|shard| Some((shard, shard.metadata.info(name)?)));
        let (shard, info) = found.ok_or_else(|| fault("is missing".to_owned()))?;
        let shape: Vec<i64> = info.shape.iter().map(|&size| size as i64).collect();
        if shape != target.size() {
            return Err(fault(format!("has the shape {shape:?}, not {:?}", target.size())));
        }
        let kind = match info.dtype {
            Dtype::BF16 => Kind::BFloat16,
            Dtype::F16 => Kind::Half,
            Dtype::F32 => Kind::Float,
            other => return Err(fault(format!("has the unsupported type {other:?}"))),
        };
        let bytes = &shard.bytes[shard.data_start..][info.data_offsets.0..info.data_offsets.1];
        Ok(target.f_copy_(&Tensor::f_from_data_size(bytes, &shape, kind)?)?)
    }
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            // SAFETY: the map is only read, and weights are replaced by renaming, not rewritten.
            let bytes = unsafe { Mmap::map(&File::open(path)?) }?;
            let (header_length, metadata) = SafeTensors::read_metadata(&bytes)?;
            Ok(Self { bytes, data_start: size_of::<u64>() + header_length, metadata })
        };
        open().map_err(|cause| {
            let message = format!("cannot read {}: {cause}", path.display());
            bad_input(message, "check that the file was written or downloaded to its end")
        })
    }
}

/// Writes tensors as fp32, atomically.
pub fn save_tensors(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let mut buffers = Vec::new();
    for (_, tensor) in tensors {
        let mut bytes = vec![0; tensor.numel() * size_of::<f32>()];
        tensor.to(Device::Cpu).to_kind(Kind::Float).f_copy_data_u8(&mut bytes, tensor.numel())?;
        buffers.push(bytes);
    }
    let mut views = Vec::new();
    for ((name, tensor), bytes) in tensors.iter().zip(&buffers) {
        let shape = tensor.size().into_iter().map(|size| size as usize).collect();
        views.push((name, TensorView::new(Dtype::F32, shape, bytes)?));
    }
    let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    write_file(path, safetensors::serialize(views, Some(metadata))?)
}
