//! libtorch's dispatcher and streams, which tch does not expose. A failure panics, as in tch.

use std::ffi::{CStr, c_char};

use tch::Tensor;
use torch_sys::C_tensor;

#[derive(Clone, Copy)]
pub(crate) enum Argument<'a> {
    None,
    Tensor(&'a Tensor),
    /// The tensor's number type.
    KindOf(&'a Tensor),
    Int(i64),
    Float(f64),
    Bool(bool),
}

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
    fn arc_streams(near: *const C_tensor, current: *mut i64, other: *mut i64) -> *const c_char;
    fn arc_set_stream(near: *const C_tensor, id: i64) -> *const c_char;
    fn arc_wait_stream(near: *const C_tensor, waiting: i64, awaited: i64) -> *const c_char;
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

/// [`call_operator`], with each argument converted.
macro_rules! call {
    ($name:expr, $($argument:expr),+ $(,)?) => {
        $crate::libtorch::call_operator($name, &[$($argument.into()),+])
    };
}
pub(crate) use call;

/// The first `N` results of an operator of libtorch's, or of one that Python has registered.
pub(crate) fn call_operator<const N: usize>(name: &CStr, arguments: &[Argument]) -> [Tensor; N] {
    let raw = |argument: &Argument| match *argument {
        Argument::None => RawArgument::None,
        Argument::Tensor(tensor) => RawArgument::Tensor(tensor.as_ptr()),
        Argument::KindOf(tensor) => RawArgument::KindOf(tensor.as_ptr()),
        Argument::Int(number) => RawArgument::Int(number),
        Argument::Float(number) => RawArgument::Float(number),
        Argument::Bool(flag) => RawArgument::Bool(flag),
    };
    let raw: Vec<RawArgument> = arguments.iter().map(raw).collect();
    let mut results = [(); N].map(|()| Tensor::new());
    let slots = results.each_mut().map(Tensor::as_mut_ptr);
    // SAFETY: all the tensors outlive the call, and the counts are those of the two arrays.
    unsafe { check(arc_call(name.as_ptr(), raw.as_ptr(), raw.len(), slots.as_ptr(), N)) };
    results
}

/// `sum += scale * addend` in one launch, and in the number type of `sum`.
pub fn add_scaled(sum: &mut Tensor, addend: &Tensor, scale: f64) {
    let [] = call!(c"aten::add_.Tensor", &*sum, addend, scale);
}

/// A queue of work on a device.
pub(crate) struct Stream {
    /// Names the device.
    near: Tensor,
    id: i64,
}

impl Stream {
    /// This thread's stream on the tensor's device, and another. On a CPU they are the same.
    pub(crate) fn current_and_other(tensor: &Tensor) -> [Self; 2] {
        let (mut current, mut other) = (0, 0);
        // SAFETY: the three pointers are valid for the call.
        unsafe { check(arc_streams(tensor.as_ptr(), &raw mut current, &raw mut other)) };
        [current, other].map(|id| Self { near: tensor.new_empty(0, options_of(tensor)), id })
    }

    /// Sends this thread's later operators here.
    pub(crate) fn make_current(&self) {
        // SAFETY: libtorch gave this id for this device, and never destroys its streams.
        unsafe { check(arc_set_stream(self.near.as_ptr(), self.id)) };
    }

    /// Later work here starts after the work that `other` has now.
    pub(crate) fn wait_for(&self, other: &Self) {
        // SAFETY: as in `make_current`.
        unsafe { check(arc_wait_stream(self.near.as_ptr(), self.id, other.id)) };
    }
}

pub(crate) fn options_of(tensor: &Tensor) -> (tch::Kind, tch::Device) {
    (tensor.kind(), tensor.device())
}

/// # Safety
/// `error` must be what a function of `libtorch.cpp` has just returned on this thread.
unsafe fn check(error: *const c_char) {
    if !error.is_null() {
        // SAFETY: it is a C string until the thread's next call.
        panic!("{}", unsafe { CStr::from_ptr(error) }.to_string_lossy());
    }
}
