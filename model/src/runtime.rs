//! Where a model computes, in which dtype, and with which implementation of its operations.

use std::fmt;

use anyhow::Result;
use arc_ops::kernels::Kernels;
use arc_ops::{AttentionBackend, Cpu, Ops, Plain, Triton};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::config::ModelConfig;
use crate::memory_plan::MemoryBudget;

/// The dtype of the frozen weights and of activations. Adapters are always kept in fp32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// bf16, except on a CPU without bf16 instructions, where it would be emulated slowly.
    #[default]
    Auto,
    /// bfloat16.
    #[serde(alias = "bfloat16")]
    Bf16,
    /// float32.
    #[serde(alias = "float32")]
    Fp32,
}

impl Precision {
    /// The dtype in which merged weights are written. `Auto` is bf16 here on every machine.
    pub(crate) fn kind_on_disk(self) -> Kind {
        match self {
            Self::Fp32 => Kind::Float,
            Self::Auto | Self::Bf16 => Kind::BFloat16,
        }
    }
}

/// torch's name for one of the two dtypes that a model can have.
pub(crate) fn dtype_name(kind: Kind) -> &'static str {
    if kind == Kind::Float { "float32" } else { "bfloat16" }
}

/// Which kernels run the model's operations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KernelChoice {
    /// Triton kernels on a GPU, and arc-train's CPU kernels on a CPU that supports them.
    #[default]
    Auto,
    /// Only libtorch's own operators.
    Plain,
    /// Triton kernels. On a CPU they run in Triton's interpreter, which is slow and for tests.
    Triton,
}

/// The dtype in which the sampler's KV cache stores keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CacheDtype {
    /// The model's own dtype.
    #[default]
    Auto,
    /// FP8 (E4M3), which holds about twice as many tokens as bf16.
    Fp8,
}

/// Captures the operators that the closure calls on this thread, as a CUDA graph.
pub type Capture = fn(&mut dyn FnMut()) -> Result<Replay>;

/// Runs the captured operators again, on the same buffers.
pub type Replay = Box<dyn Fn() -> Result<()>>;

/// The device, dtype and kernels that a model computes with.
#[derive(Clone, Copy, Debug)]
pub struct Runtime {
    pub(crate) device: Device,
    pub(crate) kind: Kind,
    pub(crate) cache_dtype: CacheDtype,
    implementation: Implementation,
    /// Leaked, so that a runtime stays `Copy`. The leak is a few bytes.
    ops: &'static dyn Ops,
    memory_budget: Option<MemoryBudget>,
    capture: Option<Capture>,
}

/// A [`KernelChoice`] that is resolved for a device.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Implementation {
    Plain,
    Cpu,
    Triton,
}

impl Runtime {
    /// The first GPU if there is one, and otherwise the CPU.
    pub fn detect(precision: Precision) -> Self {
        Self::new(precision, tch::Cuda::is_available().then_some(0))
    }

    /// `gpu` is an index among the visible GPUs, or `None` for the CPU. The new runtime uses no
    /// Triton kernels, as those need Python.
    pub fn new(precision: Precision, gpu: Option<usize>) -> Self {
        let device = gpu.map_or(Device::Cpu, Device::Cuda);
        let kind = match precision {
            Precision::Auto if device.is_cuda() || Kernels::detect().is_some() => Kind::BFloat16,
            Precision::Bf16 => Kind::BFloat16,
            Precision::Auto | Precision::Fp32 => Kind::Float,
        };
        if device == Device::Cpu {
            keep_freed_memory();
        }

        let implementation =
            if device.is_cuda() { Implementation::Plain } else { Implementation::Cpu };
        let ops = Box::leak(implementation.ops(kind, AttentionBackend::usual((kind, device))));
        Self {
            device,
            kind,
            cache_dtype: CacheDtype::Auto,
            implementation,
            ops,
            memory_budget: None,
            capture: None,
        }
    }

    /// Chooses the kernels. If the result [`Runtime::uses_triton`], Python must load the Triton
    /// kernels before anything is computed.
    pub fn with_kernels(self, choice: KernelChoice) -> Self {
        let implementation = match choice {
            KernelChoice::Plain => Implementation::Plain,
            KernelChoice::Auto if !self.is_gpu() => Implementation::Cpu,
            KernelChoice::Auto | KernelChoice::Triton => Implementation::Triton,
        };
        let ops = Box::leak(implementation.ops(self.kind, AttentionBackend::usual(self.options())));
        Self { implementation, ops, ..self }
    }

    pub fn with_cache_dtype(self, cache_dtype: CacheDtype) -> Self {
        Self { cache_dtype, ..self }
    }

    pub fn without_kernels(self) -> Self {
        self.with_kernels(KernelChoice::Plain)
    }

    /// Tries each fused operation on the device, at the model's sizes. An operation that fails, or
    /// differs from its plain version, is replaced by the plain version and reported to `warn`.
    pub fn verified(self, config: &ModelConfig, warn: &dyn Fn(String)) -> Self {
        let shapes = config.kernel_shapes(self.options(), self.has_fp8_cache());
        let attention = arc_ops::fastest_attention(&shapes, warn);
        let fused = self.implementation.ops(self.kind, attention);
        Self { ops: Box::leak(arc_ops::verified(fused, &shapes, warn)), ..self }
    }

    /// With a budget, training saves as many activations as fit, whatever the trainer's settings
    /// say about recomputing and offloading.
    pub fn with_memory_budget(self, memory_budget: Option<MemoryBudget>) -> Self {
        Self { memory_budget, ..self }
    }

    /// Lets the sampler on a GPU capture CUDA graphs with `capture`.
    pub fn with_graphs(self, capture: Capture) -> Self {
        Self { capture: Some(capture), ..self }
    }

    pub(crate) fn capture(&self) -> Option<Capture> {
        self.capture.filter(|_| self.is_gpu())
    }

    pub fn memory_budget(&self) -> Option<MemoryBudget> {
        self.memory_budget
    }

    pub fn ops(&self) -> &'static dyn Ops {
        self.ops
    }

    pub fn uses_triton(&self) -> bool {
        self.implementation == Implementation::Triton
    }

    pub(crate) fn has_fp8_cache(&self) -> bool {
        self.cache_dtype == CacheDtype::Fp8
    }

    pub fn is_gpu(&self) -> bool {
        self.device.is_cuda()
    }

    /// The size of the model's dtype.
    pub fn bytes_per_number(&self) -> usize {
        self.kind.elt_size_in_bytes()
    }

    /// The dtype and device, as tch's constructors of tensors take them.
    pub fn options(&self) -> (Kind, Device) {
        (self.kind, self.device)
    }

    /// Uploads token ids or positions to the device, as a flat int64 tensor.
    pub(crate) fn indices<N: TryInto<i64>>(&self, numbers: impl IntoIterator<Item = N>) -> Tensor {
        let numbers: Vec<i64> =
            numbers.into_iter().map(|number| number.try_into().unwrap_or(-1)).collect();
        arc_ops::upload(&Tensor::from_slice(&numbers), self.device)
    }
}

impl Implementation {
    /// A CPU that has no kernels for `kind` gets the plain operations.
    fn ops(self, kind: Kind, attention: AttentionBackend) -> Box<dyn Ops> {
        let plain = Plain(attention);
        match (self, Cpu::detect(kind, plain)) {
            (Self::Triton, _) => Box::new(Triton(plain)),
            (Self::Cpu, Some(cpu)) => Box::new(cpu),
            _ => Box::new(plain),
        }
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let precision = if self.kind == Kind::Float { "fp32" } else { "bf16" };
        match self.device {
            Device::Cuda(index) => write!(f, "{precision} on GPU {index}"),
            _ => write!(f, "{precision} on the CPU"),
        }
    }
}

/// Has glibc keep freed memory for reuse. By default it returns each freed tensor's pages to the
/// kernel, which then zeroes them again for the next tensor.
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes plain numbers, and may be called while other threads allocate.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
}
