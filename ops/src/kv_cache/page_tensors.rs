//! The storage of a paged KV cache, as one key tensor and one value tensor for each layer.
//!
//! Attention multiplies even masked keys and values, so a page must be zeroed before its first use.
//! On a GPU all pages are zeroed at once. On a CPU they are zeroed on demand, because a page that
//! has never been touched takes no memory.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::cache::{CacheShape, Span};
use super::fp8::{QuantizedHeads, SCALE_KIND};
use crate::kernels::PAGE_TOKENS;

pub(crate) struct PageTensors {
    pub(crate) shape: CacheShape,
    pub(crate) layers: Vec<LayerPages>,
    /// The pages from this index on have not been zeroed yet.
    zeroed_pages: usize,
}

pub(crate) struct LayerPages {
    pub(crate) keys: Pages,
    pub(crate) values: Pages,
}

/// One layer's keys, or its values.
pub(crate) struct Pages {
    /// `[G, pages, PAGE_TOKENS, D]`, in the model's dtype or as the bytes of E4M3.
    pub(crate) numbers: Tensor,
    /// `[G, pages, PAGE_TOKENS, 1]`, in an FP8 cache.
    pub(crate) scales: Option<Tensor>,
}

impl Pages {
    fn empty(shape: CacheShape) -> Result<Self> {
        let [_, groups, head_size] = shape.heads;
        let (kind, device) = shape.options;
        let allocate = |width: i64, kind: Kind| {
            Tensor::f_empty([groups, shape.pages as i64, PAGE_TOKENS as i64, width], (kind, device))
        };

        if shape.fp8 {
            let numbers = allocate(head_size, Kind::Uint8)?;
            Ok(Self { numbers, scales: Some(allocate(1, SCALE_KIND)?) })
        } else {
            Ok(Self { numbers: allocate(head_size, kind)?, scales: None })
        }
    }

    /// Writes `heads`, `[T, G, D]`, to `slots`, `[T]`.
    pub(super) fn store(&self, slots: &Tensor, heads: &Tensor) {
        let write = |pages: &Tensor, new: &Tensor| {
            let mut by_slot = pages.flatten(1, 2); // [G, slots, width]
            let _ = by_slot.index_copy_(1, slots, &new.transpose(0, 1));
        };

        match &self.scales {
            Some(scales) => {
                let quantized = QuantizedHeads::new(heads);
                write(&self.numbers, &quantized.codes);
                write(scales, &quantized.scales);
            }
            None => write(&self.numbers, heads),
        }
    }

    /// A copy of the pages at `indices`, `[G, indices, PAGE_TOKENS, D]`, in the model's dtype
    /// `kind`.
    pub(super) fn gather(&self, indices: &Tensor, kind: Kind) -> Tensor {
        let numbers = self.numbers.index_select(1, indices);
        match &self.scales {
            Some(scales) => {
                let scales = scales.index_select(1, indices);
                QuantizedHeads { codes: numbers, scales }.expand(kind)
            }
            None => numbers,
        }
    }
}

impl PageTensors {
    pub(crate) fn new(shape: CacheShape) -> Result<Self> {
        let mut layers = Vec::new();
        for _ in 0..shape.layers {
            layers.push(LayerPages { keys: Pages::empty(shape)?, values: Pages::empty(shape)? });
        }

        let mut tensors = Self { shape, layers, zeroed_pages: 0 };
        let (_, device) = shape.options;
        if device.is_cuda() {
            tensors.zero_up_to(shape.pages);
        }
        Ok(tensors)
    }

    pub(crate) fn copy_page(&mut self, from: u32, to: u32) {
        self.zero_up_to(to as usize + 1);
        for tensor in self.all_tensors() {
            tensor.select(1, to.into()).copy_(&tensor.select(1, from.into()).copy());
        }
    }

    /// Makes sure that every page of `spans` has been zeroed once.
    pub(crate) fn zero_new_pages(&mut self, spans: &[Span]) {
        if let Some(&last_page) = spans.iter().flat_map(|span| &span.pages).max() {
            self.zero_up_to(last_page as usize + 1);
        }
    }

    fn zero_up_to(&mut self, end: usize) {
        if end > self.zeroed_pages {
            for tensor in self.all_tensors() {
                let _ = tensor.slice(1, self.zeroed_pages as i64, end as i64, 1).zero_();
            }
            self.zeroed_pages = end;
        }
    }

    fn all_tensors(&self) -> impl Iterator<Item = &Tensor> {
        let all_pages = self.layers.iter().flat_map(|layer| [&layer.keys, &layer.values]);
        all_pages.flat_map(|pages| std::iter::once(&pages.numbers).chain(&pages.scales))
    }
}
