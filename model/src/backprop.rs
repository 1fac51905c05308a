//! Gradients of the adapter, one layer at a time.
//!
//! Many sequences can share a prefix: the gradients of its keys and values are summed over them,
//! and then enter the prefix's own backward pass.

use tch::{Device, Kind, Tensor, with_grad};

use crate::adapter::{Adapter, LowRank};
use crate::attention::{self, KeysValues, Recording};
use crate::block::{Activations, Block};
use crate::decoder::Decoder;
use crate::pack::{Pack, Row};
use crate::pointwise::leaf;

/// Adds gradients of an adapter to a flat fp32 buffer.
pub struct Backprop<'a> {
    decoder: &'a Decoder,
    adapter: &'a Adapter,
    lora: Vec<Vec<LowRank>>,
    gradient: &'a Tensor,
    keep: Keep,
}

/// What is kept of each layer until the backward pass reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// All that its gradient needs.
    Activations,
    /// Its input, from which it runs again.
    Input,
    /// The same, in the host's memory.
    InputOnHost,
}

/// Tokens that several rows continue, computed once. Hand it to [`Backprop::finish`] after them.
#[must_use]
pub struct Prefix {
    pack: Pack,
    tape: Vec<Saved>,
    shared: Vec<KeysValues>,
    /// Summed over the rows so far, in fp32.
    gradients: Vec<KeysValues>,
    output: Tensor,
}

enum Saved {
    Input(Tensor),
    Pass(Box<(Activations, Recording)>),
}

impl<'a> Backprop<'a> {
    /// `gradient` is laid out as the adapter's values.
    pub fn new(
        decoder: &'a Decoder,
        adapter: &'a Adapter,
        gradient: &'a Tensor,
        keep: Keep,
    ) -> Self {
        Self { decoder, adapter, lora: adapter.arranged(), gradient, keep }
    }

    /// Runs the tokens that later rows will continue.
    pub fn prefix(&self, ids: &[u32]) -> Prefix {
        let (pack, x) = self.decoder.pack(&[Row { ids, targets: Vec::new() }], 0);
        let mut shared = Vec::new();
        let (tape, output) = self.forward(x, &pack, &[], |own| shared.push(own));
        let zeros = |own: &KeysValues| own.map(|x| x.zeros_like().to_kind(Kind::Float));
        Prefix { gradients: shared.iter().map(zeros).collect(), pack, tape, shared, output }
    }

    /// Adds the gradient of `loss`, which maps the log-probabilities of the rows' targets to one
    /// number. The rows must have at least one target between them.
    pub fn accumulate(
        &self,
        rows: &[Row],
        prefix: Option<&mut Prefix>,
        loss: impl FnOnce(&Tensor) -> Tensor,
    ) {
        let start = prefix.as_ref().map_or(0, |prefix| prefix.pack.lengths[0] as usize);
        let (shared, sums) =
            prefix.map_or((&[][..], &mut [][..]), |p| (&p.shared, &mut p.gradients));
        let (pack, x) = self.decoder.pack(rows, start);
        let (tape, output) = self.forward(x, &pack, shared, drop);

        let mut upstream = self.through_head(output, rows, loss);
        for (layer, saved) in tape.into_iter().enumerate().rev() {
            let (pass, recording) = self.restore(saved, layer, &pack, shared.get(layer));
            let attend = |upstream: &Tensor| recording.gradient(upstream, sums.get_mut(layer));
            upstream =
                self.block(layer, &pack).backward(pass, &upstream, &self.sums(layer), attend);
        }
    }

    /// Adds the gradient that reaches the adapter through a prefix.
    pub fn finish(&self, prefix: Prefix) {
        let Prefix { pack, tape, gradients, output, .. } = prefix;
        let mut upstream = output.zeros_like();
        for (layer, (saved, from_rows)) in tape.into_iter().zip(gradients).enumerate().rev() {
            let (pass, recording) = self.restore(saved, layer, &pack, None);
            let attend = |upstream: &Tensor| {
                let (by_queries, mut by_own) = recording.gradient(upstream, None);
                by_own += &from_rows;
                (by_queries, by_own)
            };
            upstream =
                self.block(layer, &pack).backward(pass, &upstream, &self.sums(layer), attend);
        }
    }

    fn forward(
        &self,
        mut x: Tensor,
        pack: &Pack,
        shared: &[KeysValues],
        mut keep: impl FnMut(KeysValues),
    ) -> (Vec<Saved>, Tensor) {
        // One allocation: between the passes' own, many would leave a CPU's heap in pieces.
        let place = if self.keep == Keep::InputOnHost { Device::Cpu } else { x.device() };
        let count = if self.keep == Keep::Activations { 0 } else { self.lora.len() as i64 };
        let inputs = Tensor::empty([&[count], &x.size()[..]].concat(), (x.kind(), place));
        let mut tape = Vec::new();
        for layer in 0..self.lora.len() {
            let is_recorded = self.keep == Keep::Activations;
            if !is_recorded {
                inputs.get(layer as i64).copy_(&x);
            }
            let (pass, recording) =
                self.pass(x, layer, pack, shared.get(layer), is_recorded, &mut keep);
            x = self.block(layer, pack).output(&pass);
            tape.push(if is_recorded {
                Saved::Pass(Box::new((pass, recording)))
            } else {
                Saved::Input(inputs.get(layer as i64))
            });
        }
        (tape, x)
    }

    fn restore(
        &self,
        saved: Saved,
        layer: usize,
        pack: &Pack,
        prefix: Option<&KeysValues>,
    ) -> (Activations, Recording) {
        match saved {
            Saved::Pass(both) => *both,
            Saved::Input(input) => {
                self.pass(input.to(self.decoder.runtime.device), layer, pack, prefix, true, drop)
            }
        }
    }

    fn pass(
        &self,
        x: Tensor,
        layer: usize,
        pack: &Pack,
        prefix: Option<&KeysValues>,
        is_recorded: bool,
        keep: impl FnOnce(KeysValues),
    ) -> (Activations, Recording) {
        let mut recording = Recording::default();
        let pass = self.block(layer, pack).forward(x, |queries, own| {
            let recording = is_recorded.then_some(&mut recording);
            let attended = attention::packed(
                self.decoder.runtime,
                queries,
                &own,
                &pack.lengths,
                prefix,
                recording,
            );
            keep(own);
            attended
        });
        (pass, recording)
    }

    fn block<'b>(&'b self, layer: usize, pack: &'b Pack) -> Block<'b> {
        self.decoder.block(layer, &self.lora, &pack.rope)
    }

    fn sums(&self, layer: usize) -> Vec<Tensor> {
        self.adapter.by_product(self.gradient, layer)
    }

    /// The gradient of the loss by the last layer's output.
    fn through_head(
        &self,
        output: Tensor,
        rows: &[Row],
        loss: impl FnOnce(&Tensor) -> Tensor,
    ) -> Tensor {
        let decoder = self.decoder;
        let (places, targets) = decoder.targets(rows);
        let states = output.index_select(0, &places);
        let (logprobs, slopes) =
            decoder.target_logprobs_and_slopes(&decoder.final_norm(&states), &targets);
        let logprobs = [leaf(&logprobs)];
        let by_logprobs =
            Tensor::run_backward(&[with_grad(|| loss(&logprobs[0]))], &logprobs, false, false);
        let by_normed = (slopes * by_logprobs[0].unsqueeze(1)).to_kind(states.kind());
        let by_states = decoder.norm_gradient(&states, &decoder.norm, &by_normed);
        output.zeros_like().index_add_(0, &places, &by_states)
    }
}
