use std::fmt;

use anyhow::Result;
use arc_ops::kernels::Kernels;
use arc_ops::{AttentionBackend, Cpu, Ops, Plain, Triton};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::config::ModelConfig;
use crate::memory_plan::MemoryBudget;

/// The number type of the frozen weights and of activations. Adapters are always kept in fp32.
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

/// Which implementation of a decoder's operations runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KernelChoice {
    /// Triton kernels on a GPU, and our own on the CPUs that they cover.
    #[default]
    Auto,
    /// libtorch's operators alone.
    Plain,
    /// Triton kernels. On a CPU they run in Triton's interpreter, which is slow and for tests.
    Triton,
}

/// Captures the operators that the closure calls on this thread, as a CUDA graph.
pub type Capture = fn(&mut dyn FnMut()) -> Result<Replay>;

/// Runs the captured operators again, on the same buffers.
pub type Replay = Box<dyn Fn() -> Result<()>>;

/// Where, and in which number type, a model computes.
#[derive(Clone, Copy, Debug)]
pub struct Runtime {
    pub(crate) device: Device,
    pub(crate) kind: Kind,
    implementation: Implementation,
    /// Leaked, so that a runtime stays `Copy`. It is a few bytes.
    ops: &'static dyn Ops,
    memory_budget: Option<MemoryBudget>,
    capture: Option<Capture>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Implementation {
    Plain,
    Cpu,
    Triton,
}

impl Runtime {
    pub fn detect(precision: Precision) -> Self {
        Self::new(precision, tch::Cuda::is_available().then_some(0))
    }

    /// The GPU of that number among the visible ones, or the CPU for `None`. It uses no Triton
    /// kernels, as those need Python.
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
        Self { device, kind, implementation, ops, memory_budget: None, capture: None }
    }

    /// The same with those kernels. If it then [`Runtime::uses_triton`], Python must load them
    /// before anything is computed.
    pub fn with_kernels(self, choice: KernelChoice) -> Self {
        let implementation = match choice {
            KernelChoice::Plain => Implementation::Plain,
            KernelChoice::Auto if !self.is_gpu() => Implementation::Cpu,
            KernelChoice::Auto | KernelChoice::Triton => Implementation::Triton,
        };
        let ops = Box::leak(implementation.ops(self.kind, AttentionBackend::usual(self.options())));
        Self { implementation, ops, ..self }
    }

    pub fn without_kernels(self) -> Self {
        self.with_kernels(KernelChoice::Plain)
    }

    /// The same, after trying each fused operation on the device at the model's widths. One that
    /// fails or differs is replaced by its plain twin, and named to `warn`.
    pub fn verified(self, config: &ModelConfig, warn: &dyn Fn(String)) -> Self {
        let shapes = config.shapes(self.options());
        let fused = self.implementation.ops(self.kind, arc_ops::fastest_attention(&shapes, warn));
        Self { ops: Box::leak(arc_ops::verified(fused, &shapes, warn)), ..self }
    }

    /// The same, where training keeps as many activations as fit the budget, whatever its settings
    /// say of recomputing and offloading.
    pub fn with_memory_budget(self, memory_budget: Option<MemoryBudget>) -> Self {
        Self { memory_budget, ..self }
    }

    /// The same, where the sampler on a GPU captures CUDA graphs with that function.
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

    pub fn is_gpu(&self) -> bool {
        self.device.is_cuda()
    }

    pub fn bytes_per_number(&self) -> usize {
        self.kind.elt_size_in_bytes()
    }

    pub fn options(&self) -> (Kind, Device) {
        (self.kind, self.device)
    }

    pub(crate) fn indices<N: TryInto<i64>>(&self, numbers: impl IntoIterator<Item = N>) -> Tensor {
        let numbers: Vec<i64> = numbers.into_iter().map(|n| n.try_into().unwrap_or(-1)).collect();
        arc_ops::upload(&Tensor::from_slice(&numbers), self.device)
    }
}

impl Implementation {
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

/// By default glibc returns each freed tensor to the kernel, which zeroes it again for the next.
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes plain numbers, and may be called while other threads allocate.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
}
