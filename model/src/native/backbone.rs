use tch::Tensor;

use super::backprop::NativeTraining;
use super::layers::Native;
use super::low_rank::LowRank;
use crate::adapter::Adapter;
use crate::backbone::{Backbone, Context, Prepared, Row, Trained, Training};
use crate::head::Head;
use crate::sampler::generator::Generator;
use crate::sampler::paged::Paged;

impl Backbone for Native {
    fn context(&self, adapter: Option<&Adapter>, ids: &[u32]) -> Context {
        let mut shared = Vec::new();
        if !ids.is_empty() {
            let (rows, context) = ([Row { ids, targets: Vec::new() }], Context::default());
            let _ =
                self.run(adapter, &context, &rows, |own| shared.push(own.map(Tensor::contiguous)));
        }
        Context { ids: ids.into(), shared }
    }

    fn states(&self, adapter: Option<&Adapter>, context: &Context, rows: &[Row]) -> Tensor {
        let places = self.places(rows);
        self.final_states(self.run(adapter, context, rows, drop), &places).1
    }

    fn prepare(&self, adapter: &Adapter) -> Prepared {
        Box::new(LowRank::of(adapter))
    }

    fn passes<'a>(&'a self, trained: &'a Trained) -> Box<dyn Training + 'a> {
        Box::new(NativeTraining::new(self, trained))
    }

    fn generator(&self, head: &Head) -> Box<dyn Generator> {
        Box::new(Paged::new(self.shallow_clone(), head.shallow_clone()))
    }
}
