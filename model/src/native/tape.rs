//! Holds each layer's activations from the forward pass to the backward pass, as a plan says.

use arc_ops::{Attention, HostTensor, Offloader};
use tch::Tensor;

use super::block::Activations;
use crate::memory_plan::MemoryPlan;

pub(crate) struct Tape {
    plan: MemoryPlan,
    layers: Vec<Saved>,
    offloader: Option<Offloader>,
    /// For a CPU's layers that are recomputed whole, room for all their inputs. Between the passes'
    /// own allocations, one for each would leave the heap in pieces.
    inputs: Option<Tensor>,
}

enum Saved {
    OnDevice(Activations),
    /// The input, and attention's output and log-sums if they are kept.
    OnHost(HostTensor, Option<[HostTensor; 2]>),
}

impl Tape {
    pub(crate) fn new(plan: MemoryPlan) -> Self {
        Self { plan, layers: Vec::new(), offloader: None, inputs: None }
    }

    /// Takes the next layer's. A copy to the host runs while the layer after it computes.
    pub(crate) fn push(&mut self, Activations { mut input, attention, products }: Activations) {
        let (layer, plan) = (self.layers.len(), self.plan);
        let attention = attention.filter(|_| layer >= plan.without_attention);
        let products = products.filter(|_| layer >= plan.without_products);
        self.offloader.iter_mut().for_each(Offloader::wait);
        if layer < plan.on_host {
            let offloader = self.offloader.get_or_insert_with(|| Offloader::new(&input));
            let attention =
                attention.map(|it| [it.output, it.log_sums].map(|x| offloader.to_host(&x)));
            return self.layers.push(Saved::OnHost(offloader.to_host(&input), attention));
        }
        if attention.is_none() && !input.device().is_cuda() {
            let shape = [&[plan.without_attention as i64], &input.size()[..]].concat();
            let all = || Tensor::empty(shape, (input.kind(), input.device()));
            let mut room = self.inputs.get_or_insert_with(all).get(layer as i64);
            room.copy_(&input);
            input = room;
        }
        self.layers.push(Saved::OnDevice(Activations { input, attention, products }));
    }

    /// Gives the last layer's, with its number. The copy back of the layer before it then starts.
    pub(crate) fn pop(&mut self) -> Option<(usize, Activations)> {
        self.fetch_last();
        self.offloader.iter_mut().for_each(Offloader::wait);
        let Saved::OnDevice(activations) = self.layers.pop()? else {
            unreachable!("it was fetched")
        };
        self.fetch_last();
        Some((self.layers.len(), activations))
    }

    fn fetch_last(&mut self) {
        let Some((last, offloader)) = self.layers.last_mut().zip(self.offloader.as_mut()) else {
            return;
        };
        if let Saved::OnHost(input, attention) = last {
            let attention = attention.as_ref().map(|both| {
                let [output, log_sums] = both.each_ref().map(|x| offloader.to_device(x));
                Attention { output, log_sums }
            });
            let input = offloader.to_device(input);
            *last = Saved::OnDevice(Activations { input, attention, products: None });
        }
    }
}
