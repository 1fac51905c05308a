//! Bindings to libtorch's dispatcher and streams, which tch does not expose. `libtorch.cpp` has the
//! C++ side. A failure panics, as in tch.

use std::ffi::{CStr, c_char};

use tch::Tensor;
use torch_sys::C_tensor;

/// One argument of an operator.
#[derive(Clone, Copy)]
pub(crate) enum Argument<'a> {
    None,
    Tensor(&'a Tensor),
    /// Passes the tensor's dtype, and not the tensor.
    KindOf(&'a Tensor),
    Int(i64),
    Float(f64),
    Bool(bool),
}

/// An [`Argument`] in the layout of `Argument` in `libtorch.cpp`.
#[repr(C, i32)]
#[expect(dead_code, reason = "the C++ side reads the fields")]
enum RawArgument {
    None,
    Tensor(*const C_tensor),
    KindOf(*const C_tensor),
    Int(i64),
    Float(f64),
    Bool(bool),
}

unsafe extern "C" {
    fn arc_call(
        name: *const c_char,
        arguments: *const RawArgument,
        argument_count: usize,
        results: *const *mut C_tensor,
        result_count: usize,
    ) -> *const c_char;
    fn arc_streams(on_device: *const C_tensor, current: *mut i64, other: *mut i64)
    -> *const c_char;
    fn arc_set_stream(on_device: *const C_tensor, id: i64) -> *const c_char;
    fn arc_wait_stream(on_device: *const C_tensor, waiting: i64, awaited: i64) -> *const c_char;
}

impl Argument<'_> {
    fn to_raw(self) -> RawArgument {
        match self {
            Self::None => RawArgument::None,
            Self::Tensor(tensor) => RawArgument::Tensor(tensor.as_ptr()),
            Self::KindOf(tensor) => RawArgument::KindOf(tensor.as_ptr()),
            Self::Int(number) => RawArgument::Int(number),
            Self::Float(number) => RawArgument::Float(number),
            Self::Bool(flag) => RawArgument::Bool(flag),
        }
    }
}

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<i64> for Argument<'_> {
    fn from(number: i64) -> Self {
        Self::Int(number)
    }
}

impl From<f64> for Argument<'_> {
    fn from(number: f64) -> Self {
        Self::Float(number)
    }
}

impl From<bool> for Argument<'_> {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl<T: Into<Self>> From<Option<T>> for Argument<'_> {
    fn from(optional: Option<T>) -> Self {
        optional.map_or(Self::None, Into::into)
    }
}

/// Calls [`call_operator`], converting each argument to an [`Argument`]. The pattern on the left
/// sets the number of results: `let [out] = call!(..)` takes one, and `let [] = call!(..)` none.
macro_rules! call {
    ($name:expr, $($argument:expr),+ $(,)?) => {
        $crate::libtorch::call_operator($name, &[$($argument.into()),+])
    };
}
pub(crate) use call;

/// Calls an operator by name, and returns its first `N` results. The operator may be libtorch's own
/// or one that Python has registered. The first argument must be a tensor, and selects the device.
pub(crate) fn call_operator<const N: usize>(name: &CStr, arguments: &[Argument]) -> [Tensor; N] {
    let raw: Vec<RawArgument> = arguments.iter().copied().map(Argument::to_raw).collect();
    let mut results: [Tensor; N] = std::array::from_fn(|_| Tensor::new());
    let result_pointers = results.each_mut().map(Tensor::as_mut_ptr);
    // SAFETY: all the tensors outlive the call, and the two counts are the lengths of the arrays.
    unsafe { check(arc_call(name.as_ptr(), raw.as_ptr(), raw.len(), result_pointers.as_ptr(), N)) };
    results
}

/// `sum += scale * addend` in one kernel launch, and in the dtype of `sum`.
pub fn add_scaled(sum: &mut Tensor, addend: &Tensor, scale: f64) {
    let [] = call!(c"aten::add_.Tensor", &*sum, addend, scale);
}

/// A queue of work on a device, such as a CUDA stream.
pub(crate) struct Stream {
    /// An empty tensor, which tells the C++ side the stream's device.
    on_device: Tensor,
    id: i64,
}

impl Stream {
    /// This thread's current stream on the tensor's device, and a second stream. On a CPU both are
    /// the same stream.
    pub(crate) fn current_and_other(tensor: &Tensor) -> [Self; 2] {
        let mut current = 0;
        let mut other = 0;
        // SAFETY: the three pointers are valid for the call.
        unsafe { check(arc_streams(tensor.as_ptr(), &raw mut current, &raw mut other)) };
        [current, other].map(|id| Self { on_device: tensor.new_empty(0, options_of(tensor)), id })
    }

    /// Queues this thread's later operators on this stream.
    pub(crate) fn make_current(&self) {
        // SAFETY: libtorch gave this id for this device, and never destroys its streams.
        unsafe { check(arc_set_stream(self.on_device.as_ptr(), self.id)) };
    }

    /// Makes later work on this stream start after all the work already queued on `other`.
    pub(crate) fn wait_for(&self, other: &Self) {
        // SAFETY: libtorch gave both ids for this device, and never destroys its streams.
        unsafe { check(arc_wait_stream(self.on_device.as_ptr(), self.id, other.id)) };
    }
}

/// A tensor's dtype and device, as tch's constructors take them.
pub(crate) fn options_of(tensor: &Tensor) -> (tch::Kind, tch::Device) {
    (tensor.kind(), tensor.device())
}

/// Panics with the message `error`, unless the pointer is null.
///
/// # Safety
/// `error` must be what a function of `libtorch.cpp` has just returned on this thread.
unsafe fn check(error: *const c_char) {
    if !error.is_null() {
        // SAFETY: `error` is a valid C string until the thread's next call.
        panic!("{}", unsafe { CStr::from_ptr(error) }.to_string_lossy());
    }
}
