//! The storage of a paged KV cache, as one key tensor and one value tensor for each layer.
//!
//! Attention multiplies even masked keys and values, so a page must be zeroed before its first use.
//! On a GPU all pages are zeroed at once. On a CPU they are zeroed on demand, because a page that
//! has never been touched takes no memory.

use anyhow::Result;
use tch::Tensor;

use super::cache::{CacheShape, Span};
use crate::attention::KeysValues;
use crate::kernels::PAGE_TOKENS;

pub(crate) struct PageTensors {
    pub(crate) shape: CacheShape,
    /// Each tensor is `[G, pages, PAGE_TOKENS, D]`.
    pub(crate) layers: Vec<KeysValues>,
    /// The pages from this index on have not been zeroed yet.
    zeroed_pages: usize,
}

impl PageTensors {
    pub(crate) fn new(shape: CacheShape) -> Result<Self> {
        let [_, groups, head_size] = shape.heads;
        let tensor_shape = [groups, shape.pages as i64, PAGE_TOKENS as i64, head_size];
        let mut layers = Vec::new();
        for _ in 0..shape.layers {
            let keys = Tensor::f_empty(tensor_shape, shape.options)?;
            let values = Tensor::f_empty(tensor_shape, shape.options)?;
            layers.push(KeysValues { keys, values });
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
        self.layers.iter().flat_map(|layer| [&layer.keys, &layer.values])
    }
}
