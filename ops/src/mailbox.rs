//! Tensors to and from `arc_train.backbone.mailbox`, which Python must have imported. They cross in
//! order, and without a copy.

use tch::Tensor;

use crate::libtorch::call;

pub fn put(tensor: &Tensor) {
    let [] = call!(c"arc_train_mailbox::put", tensor);
}

pub fn take() -> Tensor {
    // A call runs on the device of its first argument, so it needs one.
    let [tensor] = call!(c"arc_train_mailbox::take", &Tensor::from(0));
    tensor
}
