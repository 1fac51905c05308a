use std::cell::OnceCell;

use tch::{Kind, Tensor};

/// The rotary embedding's angles for a run of tokens.
pub struct Angles {
    /// fp32 `[T, D / 2]`
    pub(crate) cos: Tensor,
    pub(crate) sin: Tensor,
    kind: Kind,
    tables: OnceCell<Tables>,
}

/// `[T, 1, D]` in the model's number type, to multiply whole heads by.
pub(crate) struct Tables {
    pub(crate) cos: Tensor,
    /// With its first half negated.
    pub(crate) sin: Tensor,
    /// The negative of `sin`, which turns the other way.
    pub(crate) sin_back: Tensor,
}

impl Angles {
    /// From fp32 `[T, D / 2]` cosines and sines, for heads of that number type.
    pub fn new(cos: Tensor, sin: Tensor, kind: Kind) -> Self {
        Self { cos, sin, kind, tables: OnceCell::new() }
    }

    pub(crate) fn tables(&self) -> &Tables {
        self.tables.get_or_init(|| {
            let table =
                |halves: [&Tensor; 2]| Tensor::cat(&halves, 1).to_kind(self.kind).unsqueeze(1);
            let sin = table([&-&self.sin, &self.sin]);
            Tables { cos: table([&self.cos, &self.cos]), sin_back: -&sin, sin }
        })
    }
}
