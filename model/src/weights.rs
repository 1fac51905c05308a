//! safetensors files. They are read in pieces, so that loading holds no second copy of anything.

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

/// The numbers that a CPU reads or writes at once: a multiple of NF4's block.
const PIECE: usize = 1 << 21;
/// A piece for a GPU is read by several threads, which each take this much at a time.
const BYTES_PER_READ: usize = 4 << 20;
/// The host waits for the GPU after so many pieces, which bounds the pinned memory in flight.
const PIECES_IN_FLIGHT: usize = 8;
/// With this key set to `random` in its header, a file stands for random weights and holds none.
/// Speed checks use it to time a large model without writing or reading it.
const FILL_KEY: &str = "arc_train_fill";
/// The `initializer_range` of transformers.
const RANDOM_DEVIATION: f64 = 0.02;
/// How much of each tensor a fingerprint covers.
const SAMPLED_BYTES: usize = 4096;

pub(crate) const SHARD_INDEX: &str = "model.safetensors.index.json";

/// The tensors of one or more safetensors files, by name.
pub struct TensorFiles {
    origin: PathBuf,
    shards: Vec<Shard>,
    uploaded_pieces: Cell<usize>,
}

struct Shard {
    file: File,
    data_start: usize,
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

impl TensorFiles {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::new(path, vec![Shard::open(path)?]))
    }

    fn new(origin: &Path, shards: Vec<Shard>) -> Self {
        Self { origin: origin.to_owned(), shards, uploaded_pieces: Cell::new(0) }
    }

    /// Opens the weights in a model's folder, whether they are sharded or not.
    pub fn of_model(folder: &Path) -> Result<Self> {
        let (single, index) = (folder.join("model.safetensors"), folder.join(SHARD_INDEX));
        if single.exists() {
            return Self::open(&single);
        }
        if !index.exists() {
            let message = format!("{} has no weights", folder.display());
            let hint = "it needs model.safetensors, or shards and their index";
            return Err(bad_input(message, hint));
        }
        let names: BTreeSet<String> =
            read_json::<Index>(&index)?.weight_map.into_values().collect();
        let shards = names.iter().map(|name| Shard::open(&folder.join(name)));
        Ok(Self::new(folder, shards.collect::<Result<_>>()?))
    }

    /// Tells one model's weights from another's, however they are sharded and wherever they lie.
    /// It covers each tensor's name and first 4 KiB, so it takes a moment at any size.
    pub fn fingerprint(&self) -> Result<String> {
        let mut fingerprint = Fingerprint::default();
        for name in self.shapes().keys() {
            let (shard, info) = self.find(name)?;
            let (start, end) = info.data_offsets;
            fingerprint.add(name).add(self.bytes(shard, start, SAMPLED_BYTES.min(end - start))?);
        }
        Ok(fingerprint.hex())
    }

    pub(crate) fn shapes(&self) -> BTreeMap<String, Vec<i64>> {
        let tensors = self.shards.iter().flat_map(|shard| shard.metadata.tensors());
        tensors.map(|(name, info)| (name, shape_of(info))).collect()
    }

    /// Copies a tensor into `target`, which sets the device, number type and expected shape.
    pub fn read_into(&self, name: &str, target: &mut Tensor) -> Result<()> {
        self.read_pieces(name, &target.size(), target.device(), |start, piece| {
            target.view(-1).narrow(0, start, piece.size()[0]).copy_(piece);
        })
    }

    /// Hands `take` the tensor's numbers in flat pieces on `device`, each with the place of its
    /// first number. A GPU copies one piece while the next is read.
    pub(crate) fn read_pieces(
        &self,
        name: &str,
        shape: &[i64],
        device: Device,
        mut take: impl FnMut(i64, &Tensor),
    ) -> Result<()> {
        let (shard, info) = self.find(name)?;
        if shape_of(info) != shape {
            return Err(self.fault(name, &format!("has the shape {:?}, not {shape:?}", info.shape)));
        }
        let kind = match info.dtype {
            Dtype::BF16 => Kind::BFloat16,
            Dtype::F16 => Kind::Half,
            Dtype::F32 => Kind::Float,
            other => return Err(self.fault(name, &format!("has the unsupported type {other:?}"))),
        };
        let size = kind.elt_size_in_bytes();
        let numbers = info.shape.iter().product();
        let piece_length = if device.is_cuda() { PINNED_PIECE_BYTES / size } else { PIECE };
        for start in (0..numbers).step_by(piece_length) {
            let count = piece_length.min(numbers - start);
            let piece = if shard.stands_for_random_weights() {
                random_piece(count, shape, (kind, device))?
            } else {
                self.read_piece(shard, info.data_offsets.0 + start * size, count, (kind, device))?
            };
            take(start as i64, &piece);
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
        if let Device::Cuda(index) = options.1 {
            self.uploaded_pieces.update(|pieces| pieces + 1);
            if self.uploaded_pieces.get().is_multiple_of(PIECES_IN_FLIGHT) {
                tch::Cuda::synchronize(index as i64);
            }
        }
        upload_with(count, options, |bytes| {
            let read = |(index, part)| shard.read(first_byte + index * BYTES_PER_READ, part);
            let parts = bytes.par_chunks_mut(BYTES_PER_READ).enumerate();
            parts.try_for_each(read).with_context(|| self.unreadable())
        })
    }

    /// Whether two tensors have the same bytes.
    pub(crate) fn are_equal(&self, names: [String; 2]) -> Result<bool> {
        let ((a, of_a), (b, of_b)) = (self.find(&names[0])?, self.find(&names[1])?);
        let ((start_a, end_a), (start_b, end_b)) = (of_a.data_offsets, of_b.data_offsets);
        let mut is_equal = end_a - start_a == end_b - start_b;
        for at in (0..end_a - start_a).step_by(PIECE) {
            let count = PIECE.min(end_a - start_a - at);
            is_equal = is_equal
                && self.bytes(a, start_a + at, count)? == self.bytes(b, start_b + at, count)?;
        }
        Ok(is_equal)
    }

    fn find(&self, name: &str) -> Result<(&Shard, &TensorInfo)> {
        let found = self.shards.iter().find_map(|shard| Some((shard, shard.metadata.info(name)?)));
        found.ok_or_else(|| self.fault(name, "is missing"))
    }

    fn bytes(&self, shard: &Shard, start: usize, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        shard.read(start, &mut bytes).with_context(|| self.unreadable())?;
        Ok(bytes)
    }

    fn unreadable(&self) -> String {
        format!("cannot read {}", self.origin.display())
    }

    fn fault(&self, name: &str, cause: &str) -> anyhow::Error {
        let message = format!("{}: the tensor {name} {cause}", self.origin.display());
        bad_input(message, "the weights must belong to the configured model")
    }
}

fn shape_of(info: &TensorInfo) -> Vec<i64> {
    info.shape.iter().map(|&size| size as i64).collect()
}

/// Part of a new tensor of that shape: ones for a norm's weight, and else normal numbers.
fn random_piece(count: usize, shape: &[i64], options: (Kind, Device)) -> Result<Tensor> {
    let mut piece = Tensor::f_empty([count as i64], options)?;
    Ok(if shape.len() == 1 { piece.fill_(1) } else { piece.normal_(0.0, RANDOM_DEVIATION) })
}

impl Shard {
    fn read(&self, first_byte: usize, bytes: &mut [u8]) -> std::io::Result<()> {
        self.file.read_exact_at(bytes, (self.data_start + first_byte) as u64)
    }

    fn stands_for_random_weights(&self) -> bool {
        let fill = self.metadata.metadata().as_ref().and_then(|keys| keys.get(FILL_KEY));
        fill.is_some_and(|fill| fill == "random")
    }

    fn open(path: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            let file = File::open(path)?;
            // SAFETY: the map is only read, and weights are replaced by renaming, not rewritten.
            let bytes = unsafe { Mmap::map(&file) }?;
            let (header_length, metadata) = SafeTensors::read_metadata(&bytes)?;
            Ok(Self { file, data_start: size_of::<u64>() + header_length, metadata })
        };
        open().map_err(|cause| {
            let message = format!("cannot read {}: {cause}", path.display());
            bad_input(message, "check that the file was written or downloaded to its end")
        })
    }
}

/// Writes fp32 or bf16 tensors atomically, a piece at a time.
pub fn save_tensors(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let bytes_of = |tensor: &Tensor| tensor.numel() * tensor.kind().elt_size_in_bytes();
    let (mut infos, mut end) = (Vec::new(), 0);
    for (name, tensor) in tensors {
        let shape = tensor.size().into_iter().map(|size| size as usize).collect();
        let dtype = if tensor.kind() == Kind::BFloat16 { Dtype::BF16 } else { Dtype::F32 };
        let data_offsets = (end, end + bytes_of(tensor));
        infos.push((name.clone(), TensorInfo { dtype, shape, data_offsets }));
        end = data_offsets.1;
    }
    let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let mut header = serde_json::to_vec(&Metadata::new(Some(format), infos)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = AtomicFile::create(path)?;
    let mut write = |bytes: &[u8]| {
        file.write_all(bytes).with_context(|| format!("cannot write {}", path.display()))
    };
    write(&(header.len() as u64).to_le_bytes())?;
    write(&header)?;
    for piece in tensors.iter().flat_map(|(_, tensor)| tensor.reshape(-1).split(PIECE as i64, 0)) {
        let mut bytes = vec![0; bytes_of(&piece)];
        piece.to(Device::Cpu).f_copy_data_u8(&mut bytes, piece.numel())?;
        write(&bytes)?;
    }
    file.commit()
}
