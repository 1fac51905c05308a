//! Holds fused operations to their plain twins on the device that will run them.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use parking_lot::Mutex;
use tch::{Kind, Tensor};

use crate::attention::AttentionBackend;
use crate::failure::cause_of_panic;
use crate::fallback::{TWIN, WithFallbacks};
use crate::ops::Ops;
use crate::plain::Plain;
use crate::speed::least_seconds;
use crate::trials::{AttentionTrial, Operation, Shapes};

/// Relative errors. Two right answers in bf16 differ by up to about 0.01.
const FP32_TOLERANCE: f64 = 1e-4;
const BF16_TOLERANCE: f64 = 3e-2;
const TIMED_TOKENS: i64 = 4096;
/// cuDNN's lead must pay for its padding and its plans.
const CUDNN_MARGIN: f64 = 1.2;

/// `fused`, with each operation that fails or differs replaced by its twin and named to `warn`.
pub fn verified(fused: Box<dyn Ops>, shapes: &Shapes, warn: &dyn Fn(String)) -> Box<dyn Ops> {
    let mut replaced = Vec::new();
    for operation in shapes.operations() {
        if let Err(fault) = compare(operation, &*fused, shapes) {
            warn(format!("the fused {operation} is replaced by its plain twin, as it {fault}"));
            replaced.push(operation);
        }
    }
    if replaced.is_empty() { fused } else { Box::new(WithFallbacks { fused, replaced }) }
}

/// cuDNN's attention if it is right and clearly quicker on this GPU, and else the usual one.
pub fn fastest_attention(shapes: &Shapes, warn: &dyn Fn(String)) -> AttentionBackend {
    let (usual, cudnn) = (AttentionBackend::usual(shapes.options), AttentionBackend::Cudnn);
    if !shapes.options.1.is_cuda() || usual == AttentionBackend::Unfused {
        return usual;
    }
    let trial = AttentionTrial::new(shapes, &[TIMED_TOKENS], 0);
    let seconds = |backend| least_seconds(shapes.options.1, || trial.run(&Plain(backend)));
    let is_quicker = compare(Operation::Attention, &Plain(cudnn), shapes)
        .and_then(|()| failure_of(|| seconds(cudnn) * CUDNN_MARGIN < seconds(usual)));
    match is_quicker {
        Ok(true) => return cudnn,
        Ok(false) => {}
        Err(fault) => warn(format!("cuDNN's attention is not used, as it {fault}")),
    }
    usual
}

fn compare(operation: Operation, fused: &dyn Ops, shapes: &Shapes) -> Result<(), String> {
    let expected = operation.run(&TWIN, shapes);
    let all_agree =
        || operation.run(fused, shapes).iter().zip(&expected).try_for_each(|(a, b)| agrees(a, b));
    failure_of(all_agree)?.map_err(|error| format!("differs from the twin by {error:.1e}"))
}

/// Fails with the relative error of the worst row, if that is more than rounding explains.
pub fn agrees(ours: &Tensor, expected: &Tensor) -> Result<(), f64> {
    let tolerance = if expected.kind() == Kind::Float { FP32_TOLERANCE } else { BF16_TOLERANCE };
    let error = worst_row_error(ours, expected);
    if error <= tolerance { Ok(()) } else { Err(error) }
}

/// A short row is measured against the mean row too, so that its rounding does not count for more.
fn worst_row_error(ours: &Tensor, expected: &Tensor) -> f64 {
    assert_eq!((ours.size(), ours.kind()), (expected.size(), expected.kind()), "wrong shape");
    let [ours, expected] =
        [ours, expected].map(|x| x.to_kind(Kind::Float).reshape([x.size()[0], -1]));
    let lengths = |rows: &Tensor| rows.square().sum_dim_intlist(1, false, None).sqrt();
    let scale = (lengths(&expected) + lengths(&expected).mean(None)) / 2.0;
    (lengths(&(ours - &expected)) / scale).max().double_value(&[])
}

/// Runs `work`, and turns a panic, which is how libtorch's failures arrive, into its first line.
pub fn failure_of<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    static SWAPPING_HOOKS: Mutex<()> = Mutex::new(());
    let _turn = SWAPPING_HOOKS.lock();
    let (usual, thread) = (Arc::new(panic::take_hook()), std::thread::current().id());
    let for_others = Arc::clone(&usual);
    panic::set_hook(Box::new(move |panic| {
        if std::thread::current().id() != thread {
            for_others(panic);
        }
    }));
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    panic::set_hook(Box::new(move |panic| usual(panic)));
    result.map_err(|payload| format!("fails: {:.300}", cause_of_panic(&*payload)))
}
