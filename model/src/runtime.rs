use std::fmt;

use arc_kernels::{Fp32Kernels, Kernels, WIDTH_STEP};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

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

/// Where, and in which number type, a model computes.
#[derive(Clone, Copy, Debug)]
pub struct Runtime {
    pub(crate) device: Device,
    pub(crate) kind: Kind,
    kernels: Option<Kernels>,
    fp32_kernels: Option<Fp32Kernels>,
}

impl Runtime {
    /// The first GPU if there is one, or the CPU.
    pub fn detect(precision: Precision) -> Self {
        Self::new(precision, tch::Cuda::is_available().then_some(0))
    }

    /// The GPU of that number among the visible ones, or the CPU for `None`.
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
        let kernels = Kernels::detect().filter(|_| device == Device::Cpu && kind == Kind::BFloat16);
        let fp32_kernels = Fp32Kernels::detect()
            .filter(|own| device == Device::Cpu && kind == Kind::Float && !own.is_outdone());
        Self { device, kind, kernels, fp32_kernels }
    }

    /// The same with libtorch's operators alone, as every device but some CPUs has it.
    pub fn without_kernels(self) -> Self {
        Self { kernels: None, fp32_kernels: None, ..self }
    }

    /// Our own kernels, if this device has them and they take rows of that width.
    pub(crate) fn kernels_for(&self, width: i64) -> Option<Kernels> {
        self.kernels.filter(|_| (width as usize).is_multiple_of(WIDTH_STEP))
    }

    /// The same for a sampler's step in fp32.
    pub(crate) fn fp32_kernels_for(&self, width: i64) -> Option<Fp32Kernels> {
        self.fp32_kernels.filter(|_| (width as usize).is_multiple_of(WIDTH_STEP))
    }

    /// Whether it computes on a GPU.
    pub fn is_gpu(&self) -> bool {
        self.device.is_cuda()
    }

    /// The size of one number.
    pub fn bytes_per_number(&self) -> usize {
        self.kind.elt_size_in_bytes()
    }

    pub(crate) fn options(&self) -> (Kind, Device) {
        (self.kind, self.device)
    }

    /// Numbers as an index tensor on the device.
    pub(crate) fn indices<N: TryInto<i64>>(&self, numbers: impl IntoIterator<Item = N>) -> Tensor {
        let numbers: Vec<i64> = numbers.into_iter().map(|n| n.try_into().unwrap_or(-1)).collect();
        Tensor::from_slice(&numbers).to(self.device)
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
