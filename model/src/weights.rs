//! Reads and writes safetensors files. Tensors move in pieces, so that neither loading nor saving
//! holds a second copy of a whole tensor.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arc_data::files::{AtomicFile, Fingerprint, bad_input, read_json};
use arc_ops::{PINNED_PIECE_BYTES, upload_with};
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use tch::{Device, Kind, Tensor};

/// How many numbers a CPU reads or writes at once. It is a multiple of NF4's block size.
const PIECE_LENGTH: usize = 1 << 21;
/// Several threads read one piece. Each takes this many bytes at a time.
const BYTES_PER_READ: usize = 4 << 20;
/// The host waits for the GPU after this many pieces, which bounds the pinned memory in flight.
const PIECES_IN_FLIGHT: usize = 8;
/// If a file's header sets this key to `random`, the file holds no data and stands for random
/// weights. Speed checks use such a file to time a large model without writing or reading weights.
const FILL_KEY: &str = "arc_train_fill";
/// The standard deviation of random weights: the `initializer_range` of transformers.
const RANDOM_DEVIATION: f64 = 0.02;
/// How much of each tensor a fingerprint covers.
const FINGERPRINTED_BYTES: usize = 4096;

pub(crate) const SHARD_INDEX: &str = "model.safetensors.index.json";

/// The tensors of one or more safetensors files, by name.
pub struct TensorFiles {
    /// The file or folder that error messages name.
    origin: PathBuf,
    shards: Vec<Shard>,
    uploaded_pieces: Cell<usize>,
}

/// One open safetensors file.
struct Shard {
    file: File,
    /// The offset in the file at which the header ends and the tensors begin.
    data_start: usize,
    metadata: Metadata,
}

/// The contents of [`SHARD_INDEX`].
#[derive(Deserialize)]
struct ShardIndex {
    /// The file name of each tensor.
    weight_map: HashMap<String, String>,
}

impl TensorFiles {
    /// Opens a single safetensors file.
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::new(path, vec![Shard::open(path)?]))
    }

    /// Opens the weights in a model's folder, whether they are in one file or in several.
    pub fn of_model(folder: &Path) -> Result<Self> {
        let single_file = folder.join("model.safetensors");
        if single_file.exists() {
            return Self::open(&single_file);
        }

        let index_file = folder.join(SHARD_INDEX);
        if !index_file.exists() {
            let message = format!("{} has no weights", folder.display());
            let hint = "it needs model.safetensors, or shards and their index";
            return Err(bad_input(message, hint));
        }
        let index: ShardIndex = read_json(&index_file)?;
        let names: BTreeSet<String> = index.weight_map.into_values().collect();
        let shards = names.iter().map(|name| Shard::open(&folder.join(name)));
        Ok(Self::new(folder, shards.collect::<Result<_>>()?))
    }

    fn new(origin: &Path, shards: Vec<Shard>) -> Self {
        Self { origin: origin.to_owned(), shards, uploaded_pieces: Cell::new(0) }
    }

    /// A hash that tells one model's weights from another's, however they are sharded and wherever
    /// they lie. It covers only each tensor's name and first 4 KiB, so it is quick at any size.
    pub fn fingerprint(&self) -> Result<String> {
        let mut fingerprint = Fingerprint::default();
        for name in self.shapes().keys() {
            let (shard, info) = self.find(name)?;
            let (start, end) = info.data_offsets;
            let first_bytes =
                self.read_bytes(shard, start, FINGERPRINTED_BYTES.min(end - start))?;
            fingerprint.add(name).add(first_bytes);
        }
        Ok(fingerprint.hex())
    }

    /// The shape of every tensor, by name.
    pub(crate) fn shapes(&self) -> BTreeMap<String, Vec<i64>> {
        let tensors = self.shards.iter().flat_map(|shard| shard.metadata.tensors());
        tensors.map(|(name, info)| (name, shape_of(info))).collect()
    }

    /// Copies a tensor into `target`, which sets the device, the dtype and the expected shape.
    pub fn read_into(&self, name: &str, target: &mut Tensor) -> Result<()> {
        self.read_pieces(name, &target.size(), target.device(), |start, piece| {
            target.view(-1).narrow(0, start, piece.size()[0]).copy_(piece);
        })
    }

    /// Hands the tensor to `consume` in flat pieces on `device`, each with the index of its first
    /// number. The tensor must have `shape`. A GPU copies one piece while the next is read.
    pub(crate) fn read_pieces(
        &self,
        name: &str,
        shape: &[i64],
        device: Device,
        mut consume: impl FnMut(i64, &Tensor),
    ) -> Result<()> {
        let (shard, info) = self.find(name)?;
        if shape_of(info) != shape {
            let cause = format!("has the shape {:?}, not {shape:?}", info.shape);
            return Err(self.tensor_error(name, &cause));
        }
        let kind = match info.dtype {
            Dtype::BF16 => Kind::BFloat16,
            Dtype::F16 => Kind::Half,
            Dtype::F32 => Kind::Float,
            other => {
                return Err(self.tensor_error(name, &format!("has the unsupported type {other:?}")));
            }
        };

        let (first_byte, _) = info.data_offsets;
        let dtype_bytes = kind.elt_size_in_bytes();
        let length = info.shape.iter().product();
        let piece_length =
            if device.is_cuda() { PINNED_PIECE_BYTES / dtype_bytes } else { PIECE_LENGTH };

        for start in (0..length).step_by(piece_length) {
            let count = piece_length.min(length - start);
            let piece = if shard.stands_for_random_weights() {
                random_piece(count, shape, (kind, device))?
            } else {
                self.read_piece(shard, first_byte + start * dtype_bytes, count, (kind, device))?
            };
            consume(start as i64, &piece);
        }
        Ok(())
    }

    fn read_piece(
        &self,
        shard: &Shard,
        first_byte: usize,
        count: usize,
        options: (Kind, Device),
    ) -> Result<Tensor> {
        if let (_, Device::Cuda(gpu)) = options {
            self.uploaded_pieces.update(|pieces| pieces + 1);
            if self.uploaded_pieces.get().is_multiple_of(PIECES_IN_FLIGHT) {
                tch::Cuda::synchronize(gpu as i64);
            }
        }

        upload_with(count, options, |bytes| {
            bytes
                .par_chunks_mut(BYTES_PER_READ)
                .enumerate()
                .try_for_each(|(index, part)| shard.read(first_byte + index * BYTES_PER_READ, part))
                .with_context(|| self.cannot_read_message())
        })
    }

    /// Compares two tensors' bytes, a piece at a time.
    pub(crate) fn have_same_bytes(&self, name_a: &str, name_b: &str) -> Result<bool> {
        let (shard_a, info_a) = self.find(name_a)?;
        let (shard_b, info_b) = self.find(name_b)?;
        let (start_a, end_a) = info_a.data_offsets;
        let (start_b, end_b) = info_b.data_offsets;
        let length = end_a - start_a;
        if length != end_b - start_b {
            return Ok(false);
        }

        for offset in (0..length).step_by(PIECE_LENGTH) {
            let count = PIECE_LENGTH.min(length - offset);
            let bytes_a = self.read_bytes(shard_a, start_a + offset, count)?;
            let bytes_b = self.read_bytes(shard_b, start_b + offset, count)?;
            if bytes_a != bytes_b {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn find(&self, name: &str) -> Result<(&Shard, &TensorInfo)> {
        for shard in &self.shards {
            if let Some(info) = shard.metadata.info(name) {
                return Ok((shard, info));
            }
        }
        Err(self.tensor_error(name, "is missing"))
    }

    fn read_bytes(&self, shard: &Shard, start: usize, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        shard.read(start, &mut bytes).with_context(|| self.cannot_read_message())?;
        Ok(bytes)
    }

    fn cannot_read_message(&self) -> String {
        format!("cannot read {}", self.origin.display())
    }

    fn tensor_error(&self, name: &str, cause: &str) -> anyhow::Error {
        let message = format!("{}: the tensor {name} {cause}", self.origin.display());
        bad_input(message, "the weights must belong to the configured model")
    }
}

fn shape_of(info: &TensorInfo) -> Vec<i64> {
    info.shape.iter().map(|&size| size as i64).collect()
}

/// `count` numbers of a newly initialised tensor of that shape. A vector, such as a norm's weight,
/// is all ones. A matrix is normally distributed.
fn random_piece(count: usize, shape: &[i64], options: (Kind, Device)) -> Result<Tensor> {
    let mut piece = Tensor::f_empty([count as i64], options)?;
    Ok(if shape.len() == 1 { piece.fill_(1) } else { piece.normal_(0.0, RANDOM_DEVIATION) })
}

impl Shard {
    /// `first_byte` counts from the end of the header, as a tensor's offsets do.
    fn read(&self, first_byte: usize, bytes: &mut [u8]) -> std::io::Result<()> {
        self.file.read_exact_at(bytes, (self.data_start + first_byte) as u64)
    }

    fn stands_for_random_weights(&self) -> bool {
        let fill = self.metadata.metadata().as_ref().and_then(|keys| keys.get(FILL_KEY));
        fill.is_some_and(|fill| fill == "random")
    }

    fn open(path: &Path) -> Result<Self> {
        Self::read_header(path).map_err(|cause| {
            let message = format!("cannot read {}: {cause}", path.display());
            bad_input(message, "check that the file was written or downloaded to its end")
        })
    }

    fn read_header(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        // SAFETY: the map is only read, and weights are replaced by renaming, not rewritten.
        let bytes = unsafe { Mmap::map(&file) }?;
        let (header_length, metadata) = SafeTensors::read_metadata(&bytes)?;
        Ok(Self { file, data_start: size_of::<u64>() + header_length, metadata })
    }
}

/// Writes fp32 or bf16 tensors into a safetensors file, atomically and a piece at a time.
pub fn save_tensors(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let header = safetensors_header(tensors)?;

    let mut file = AtomicFile::create(path)?;
    let mut write = |bytes: &[u8]| {
        file.write_all(bytes).with_context(|| format!("cannot write {}", path.display()))
    };
    write(&(header.len() as u64).to_le_bytes())?;
    write(&header)?;

    for (_, tensor) in tensors {
        for piece in tensor.reshape(-1).split(PIECE_LENGTH as i64, 0) {
            let mut bytes = vec![0; byte_size(&piece)];
            piece.to(Device::Cpu).f_copy_data_u8(&mut bytes, piece.numel())?;
            write(&bytes)?;
        }
    }
    file.commit()
}

/// The JSON header for the tensors end to end, padded to a multiple of 8 bytes.
fn safetensors_header(tensors: &[(String, Tensor)]) -> Result<Vec<u8>> {
    let mut infos = Vec::new();
    let mut start = 0;
    for (name, tensor) in tensors {
        let shape = tensor.size().into_iter().map(|size| size as usize).collect();
        let dtype = if tensor.kind() == Kind::BFloat16 { Dtype::BF16 } else { Dtype::F32 };
        let end = start + byte_size(tensor);
        infos.push((name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
        start = end;
    }

    let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let mut header = serde_json::to_vec(&Metadata::new(Some(format), infos)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(header)
}

pub(crate) fn byte_size(tensor: &Tensor) -> usize {
    tensor.numel() * tensor.kind().elt_size_in_bytes()
}
