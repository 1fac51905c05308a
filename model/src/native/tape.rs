//! A stack of each layer's activations, from the forward pass to the backward pass. It drops or
//! offloads activations as a [`MemoryPlan`] says.

use arc_ops::{Attention, HostTensor, Offloader};
use tch::Tensor;

use super::block::Activations;
use crate::memory_plan::MemoryPlan;

pub(crate) struct Tape {
    plan: MemoryPlan,
    layers: Vec<Saved>,
    /// Made when the first layer is offloaded.
    offloader: Option<Offloader>,
    /// On a CPU, one buffer for the inputs of all layers that save nothing else:
    /// `[layers, T, hidden]`. A separate allocation for each input, between the passes' own
    /// allocations, would fragment the heap.
    input_buffer: Option<Tensor>,
}

/// One layer's activations.
enum Saved {
    OnDevice(Activations),
    OnHost { input: HostTensor, attention: Option<HostAttention> },
}

/// An offloaded [`Attention`].
struct HostAttention {
    output: HostTensor,
    log_sums: HostTensor,
}

impl Tape {
    pub(crate) fn new(plan: MemoryPlan) -> Self {
        Self { plan, layers: Vec::new(), offloader: None, input_buffer: None }
    }

    /// Saves the next layer's activations. A copy to the host runs while the layer after it
    /// computes.
    pub(crate) fn push(&mut self, Activations { mut input, attention, matmuls }: Activations) {
        let layer = self.layers.len();
        let attention = attention.filter(|_| layer >= self.plan.without_attention);
        let matmuls = matmuls.filter(|_| layer >= self.plan.without_products);
        self.wait_for_copies();

        if layer < self.plan.on_host {
            let offloader = self.offloader.get_or_insert_with(|| Offloader::new(&input));
            let attention = attention.map(|attention| {
                let mut offload = |tensor: Tensor| offloader.to_host(&tensor);
                let output = offload(attention.output);
                let log_sums = offload(attention.log_sums);
                HostAttention { output, log_sums }
            });
            self.layers.push(Saved::OnHost { input: offloader.to_host(&input), attention });
            return;
        }

        if attention.is_none() && !input.device().is_cuda() {
            input = self.copy_into_buffer(layer, &input);
        }
        self.layers.push(Saved::OnDevice(Activations { input, attention, matmuls }));
    }

    /// Takes the last layer's index and activations off the tape. If the layer before it is on the
    /// host, its copy to the device starts, and runs while the caller computes.
    pub(crate) fn pop(&mut self) -> Option<(usize, Activations)> {
        self.start_fetching_last();
        self.wait_for_copies();
        let Saved::OnDevice(activations) = self.layers.pop()? else {
            unreachable!("the last layer was just fetched")
        };

        self.start_fetching_last();
        Some((self.layers.len(), activations))
    }

    /// Returns the view of [`Tape::input_buffer`] that holds the copy.
    fn copy_into_buffer(&mut self, layer: usize, input: &Tensor) -> Tensor {
        let buffer = self.input_buffer.get_or_insert_with(|| {
            let mut shape = input.size();
            shape.insert(0, self.plan.without_attention as i64);
            Tensor::empty(shape, (input.kind(), input.device()))
        });

        let mut copy = buffer.get(layer as i64);
        copy.copy_(input);
        copy
    }

    /// Starts copying the last layer's activations to the device, if they are on the host.
    fn start_fetching_last(&mut self) {
        let Some(offloader) = &mut self.offloader else { return };
        let Some(last) = self.layers.last_mut() else { return };
        let Saved::OnHost { input, attention } = last else { return };

        let attention = attention.as_ref().map(|attention| Attention {
            output: offloader.to_device(&attention.output),
            log_sums: offloader.to_device(&attention.log_sums),
        });
        let input = offloader.to_device(input);
        *last = Saved::OnDevice(Activations { input, attention, matmuls: None });
    }

    fn wait_for_copies(&mut self) {
        if let Some(offloader) = &mut self.offloader {
            offloader.wait();
        }
    }
}
