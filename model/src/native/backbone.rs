//! The native model as a [`Backbone`].

use tch::Tensor;

use super::backprop::NativeTraining;
use super::layers::NativeModel;
use super::low_rank::LowRank;
use crate::adapter::Adapter;
use crate::backbone::{Backbone, Context, PreparedAdapter, Row, TrainedAdapter, Training};
use crate::head::Head;
use crate::sampler::generator::Generator;
use crate::sampler::paged::PagedGenerator;

impl Backbone for NativeModel {
    fn context(&self, adapter: Option<&Adapter>, ids: &[u32]) -> Context {
        let mut keys_values = Vec::new();
        if !ids.is_empty() {
            let rows = [Row { ids, targets: Vec::new() }];
            let _ = self.infer(adapter, &Context::default(), &rows, |layer_keys_values| {
                keys_values.push(layer_keys_values.map(Tensor::contiguous));
            });
        }
        Context { ids: ids.into(), keys_values }
    }

    fn states(&self, adapter: Option<&Adapter>, context: &Context, rows: &[Row]) -> Tensor {
        let indices = self.predicting_indices(rows);
        let hidden = self.infer(adapter, context, rows, drop);
        self.final_states(hidden, &indices).normed
    }

    fn prepare(&self, adapter: &Adapter) -> PreparedAdapter {
        Box::new(LowRank::from_adapter(adapter))
    }

    fn training<'a>(&'a self, trained: &'a TrainedAdapter) -> Box<dyn Training + 'a> {
        Box::new(NativeTraining::new(self, trained))
    }

    fn generator(&self, head: &Head) -> Box<dyn Generator> {
        Box::new(PagedGenerator::new(self.shallow_clone(), head.shallow_clone()))
    }
}
