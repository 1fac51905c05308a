//! The start-up check: compares each fused operation with its plain twin on the device that will
//! run it, and picks the fastest correct attention backend.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use parking_lot::Mutex;
use tch::{Kind, Tensor};

use crate::attention::AttentionBackend;
use crate::failure::cause_of_panic;
use crate::fallback::{TWIN, WithFallbacks};
use crate::ops::Ops;
use crate::plain::Plain;
use crate::speed::fastest_run_seconds;
use crate::trials::{AttentionTrial, Operation, Shapes};

/// The largest relative error that rounding explains in fp32.
const FP32_TOLERANCE: f64 = 1e-4;
/// The same for bf16, in which two correct results differ by up to about 0.01.
const BF16_TOLERANCE: f64 = 3e-2;
/// The length of the sequence on which attention backends are timed.
const TIMED_TOKENS: i64 = 4096;
/// cuDNN must be faster by this factor, to pay for its padding and for building its plans.
const CUDNN_MARGIN: f64 = 1.2;

/// Runs a trial of each operation of `fused`. In the result, an operation that failed or differed
/// from its plain twin is replaced by the twin. `warn` gets a message for each replacement.
pub fn verified(fused: Box<dyn Ops>, shapes: &Shapes, warn: &dyn Fn(String)) -> Box<dyn Ops> {
    let mut replaced = Vec::new();
    for operation in shapes.operations(fused.has_decoding_kernels()) {
        if let Err(fault) = compare_with_twin(operation, &*fused, shapes) {
            warn(format!("the fused {operation} is replaced by its plain twin, as it {fault}"));
            replaced.push(operation);
        }
    }
    if replaced.is_empty() { fused } else { Box::new(WithFallbacks { fused, replaced }) }
}

/// cuDNN's attention if it is correct and clearly faster on this GPU, and otherwise
/// [`AttentionBackend::usual`].
pub fn fastest_attention(shapes: &Shapes, warn: &dyn Fn(String)) -> AttentionBackend {
    let (_, device) = shapes.options;
    let usual = AttentionBackend::usual(shapes.options);
    if !device.is_cuda() || usual == AttentionBackend::Unfused {
        return usual;
    }

    let cudnn = AttentionBackend::Cudnn;
    let trial = AttentionTrial::new(shapes, &[TIMED_TOKENS], 0);
    let seconds = |backend| fastest_run_seconds(device, || trial.run(&Plain(backend)));
    let cudnn_is_faster = compare_with_twin(Operation::Attention, &Plain(cudnn), shapes)
        .and_then(|()| failure_of(|| seconds(cudnn) * CUDNN_MARGIN < seconds(usual)));

    let use_cudnn = cudnn_is_faster.unwrap_or_else(|fault| {
        warn(format!("cuDNN's attention is not used, as it {fault}"));
        false
    });
    if use_cudnn { cudnn } else { usual }
}

/// Runs one operation's trial on both implementations. The error is a phrase such as "fails: ..."
/// or "differs from the twin by ...".
fn compare_with_twin(operation: Operation, fused: &dyn Ops, shapes: &Shapes) -> Result<(), String> {
    let expected = operation.run_trial(&TWIN, shapes);
    let agreement = failure_of(|| -> Result<(), f64> {
        let actual = operation.run_trial(fused, shapes);
        for (actual, expected) in actual.iter().zip(&expected) {
            agrees(actual, expected)?;
        }
        Ok(())
    })?;
    agreement.map_err(|error| format!("differs from the twin by {error:.1e}"))
}

/// Checks that two tensors differ by no more than rounding explains. The error is the relative
/// error of the worst row.
pub fn agrees(actual: &Tensor, expected: &Tensor) -> Result<(), f64> {
    let tolerance = if expected.kind() == Kind::Float { FP32_TOLERANCE } else { BF16_TOLERANCE };
    let error = worst_row_error(actual, expected);
    if error <= tolerance { Ok(()) } else { Err(error) }
}

/// The largest relative error of any row. A row's error is divided by the average of the row's own
/// norm and the mean norm of all rows, so that rounding in a row near zero is not magnified.
fn worst_row_error(actual: &Tensor, expected: &Tensor) -> f64 {
    assert_eq!((actual.size(), actual.kind()), (expected.size(), expected.kind()), "wrong shape");
    let as_rows = |x: &Tensor| x.to_kind(Kind::Float).reshape([x.size()[0], -1]);
    let norms = |rows: &Tensor| rows.square().sum_dim_intlist(1, false, None).sqrt();

    let actual = as_rows(actual);
    let expected = as_rows(expected);
    let scale = (norms(&expected) + norms(&expected).mean(None)) / 2.0; // [rows]
    (norms(&(actual - &expected)) / scale).max().double_value(&[])
}

/// Runs `work` and catches a panic, which is how libtorch's failures arrive, without printing it.
/// The error is "fails: " and the first line of the panic's message.
pub fn failure_of<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    // The panic hook is global, so only one thread at a time may swap it.
    static HOOK_LOCK: Mutex<()> = Mutex::new(());
    let _guard = HOOK_LOCK.lock();

    // Silence this thread's panics. Other threads still reach the original hook.
    let original_hook = Arc::new(panic::take_hook());
    let hook_for_other_threads = Arc::clone(&original_hook);
    let silenced_thread = std::thread::current().id();
    panic::set_hook(Box::new(move |panic| {
        if std::thread::current().id() != silenced_thread {
            hook_for_other_threads(panic);
        }
    }));

    let result = panic::catch_unwind(AssertUnwindSafe(work));
    panic::set_hook(Box::new(move |panic| original_hook(panic)));
    result.map_err(|payload| format!("fails: {:.300}", cause_of_panic(&*payload)))
}
