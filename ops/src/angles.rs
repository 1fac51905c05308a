//! The cosines and sines of the rotary position embedding (RoPE).

use std::cell::OnceCell;

use tch::{Kind, Tensor};

/// The rotary embedding's angles for a run of tokens.
pub struct Angles {
    /// fp32 `[T, D / 2]`
    pub(crate) cos: Tensor,
    /// fp32 `[T, D / 2]`
    pub(crate) sin: Tensor,
    /// The dtype of the heads that will be rotated.
    kind: Kind,
    /// Built on first use. The Triton kernels read `cos` and `sin` directly.
    tables: OnceCell<Tables>,
}

/// The angles in a form that multiplies whole heads: each table is `[T, 1, D]` in the model's
/// dtype.
pub(crate) struct Tables {
    /// `[cos, cos]`
    pub(crate) cos: Tensor,
    /// `[-sin, sin]`
    pub(crate) sin: Tensor,
    /// `[sin, -sin]`, which rotates the other way, for the backward pass.
    pub(crate) sin_backward: Tensor,
}

impl Angles {
    /// `cos` and `sin` are fp32 `[T, D / 2]`, and `kind` is the dtype of the heads to rotate.
    pub fn new(cos: Tensor, sin: Tensor, kind: Kind) -> Self {
        Self { cos, sin, kind, tables: OnceCell::new() }
    }

    pub(crate) fn tables(&self) -> &Tables {
        self.tables.get_or_init(|| {
            let sin = self.table_from_halves(&-&self.sin, &self.sin);
            let cos = self.table_from_halves(&self.cos, &self.cos);
            let sin_backward = -&sin;
            Tables { cos, sin, sin_backward }
        })
    }

    /// Joins two `[T, D / 2]` halves into `[T, 1, D]`.
    fn table_from_halves(&self, first: &Tensor, second: &Tensor) -> Tensor {
        Tensor::cat(&[first, second], 1).to_kind(self.kind).unsqueeze(1)
    }
}
