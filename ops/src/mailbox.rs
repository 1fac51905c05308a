//! Passes tensors between Rust and Python, in order and without a copy. Python must have imported
//! `arc_train.backbone.mailbox`, which registers the two operators used here.

use tch::Tensor;

use crate::libtorch::call;

/// Leaves a tensor for Python to take.
pub fn put(tensor: &Tensor) {
    let [] = call!(c"arc_train_mailbox::put", tensor);
}

/// Takes the next tensor that Python has left.
pub fn take() -> Tensor {
    // A call runs on the device of its first argument, so this one passes a dummy tensor.
    let [tensor] = call!(c"arc_train_mailbox::take", &Tensor::from(0));
    tensor
}
