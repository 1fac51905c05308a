//! Gradients of the adapter, one layer at a time.
//!
//! tch has neither activation checkpointing nor custom autograd functions. So each layer has a
//! graph of its own, and the gradient is handed from one to the next. That also lets many
//! sequences share a prefix: its keys and values are leaves of their graphs, and the summed
//! gradients of those leaves enter the prefix's own backward pass.

use tch::{Device, Kind, Tensor, no_grad, with_grad};

use crate::adapter::Adapter;
use crate::attention::{self, KeysValues};
use crate::decoder::Decoder;
use crate::rope::Rope;

/// One sequence, or what follows its prefix.
pub struct Row<'a> {
    /// Its tokens.
    pub ids: &'a [u32],
    /// The places in `ids` whose log-probabilities are wanted. The first token cannot be one.
    pub targets: Vec<usize>,
}

/// Sequences end to end, without padding.
struct Pack {
    lengths: Vec<i64>,
    rope: Rope,
}

/// Adds gradients of an adapter to a flat fp32 buffer.
pub struct Backprop<'a> {
    /// The frozen model.
    pub decoder: &'a Decoder,
    /// What is differentiated.
    pub adapter: &'a Adapter,
    /// Laid out as the adapter's values.
    pub gradient: &'a Tensor,
    /// What the forward pass leaves for the backward pass.
    pub keep: Keep,
}

/// What is kept of each layer until the backward pass reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// All that its gradient needs.
    Graph,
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

/// A prefix that needs no gradient.
#[derive(Default)]
pub struct Context {
    length: usize,
    shared: Vec<KeysValues>,
}

enum Saved {
    Input(Tensor),
    Graph(Graph),
}

/// One layer's recorded forward pass.
struct Graph {
    /// The layer's input, the adapter's values, then the prefix's keys and values if it has one.
    leaves: Vec<Tensor>,
    output: Tensor,
    own: KeysValues,
}

impl Decoder {
    /// The log-probabilities of the rows' targets, in order, without gradients.
    pub fn logprobs(&self, adapter: Option<&Adapter>, rows: &[Row]) -> Tensor {
        self.logprobs_after(adapter, &Context::default(), rows)
    }

    /// Runs tokens that later rows will continue, without gradients.
    pub fn context(&self, adapter: Option<&Adapter>, ids: &[u32]) -> Context {
        let _guard = tch::no_grad_guard();
        let (pack, mut x) = self.pack(&[Row { ids, targets: Vec::new() }], 0);
        let mut shared = Vec::new();
        for layer in (0..self.layers.len()).filter(|_| !ids.is_empty()) {
            let own;
            (x, own) = self.plain_layer(adapter, layer, &x, &pack, None);
            shared.push(own);
        }
        Context { length: ids.len(), shared }
    }

    /// As [`Decoder::logprobs`], for rows that each continue `context`.
    pub fn logprobs_after(
        &self,
        adapter: Option<&Adapter>,
        context: &Context,
        rows: &[Row],
    ) -> Tensor {
        let _guard = tch::no_grad_guard();
        let (pack, mut x) = self.pack(rows, context.length);
        for layer in 0..self.layers.len() {
            x = self.plain_layer(adapter, layer, &x, &pack, context.shared.get(layer)).0;
        }
        let (places, targets) = self.targets(rows);
        self.target_logprobs(&self.final_norm(&x.index_select(0, &places)), &targets)
    }

    /// Also returns the embedded tokens.
    fn pack(&self, rows: &[Row], start: usize) -> (Pack, Tensor) {
        let lengths = rows.iter().map(|row| row.ids.len() as i64).collect();
        let rope = self.rope(rows.iter().flat_map(|row| start..start + row.ids.len()));
        (Pack { lengths, rope }, self.embed(rows.iter().flat_map(|row| row.ids).copied()))
    }

    /// The place in the pack that predicts each target, and the target's id.
    fn targets(&self, rows: &[Row]) -> (Tensor, Tensor) {
        let (mut places, mut ids, mut start) = (Vec::new(), Vec::new(), 0);
        for row in rows {
            assert!(!row.targets.contains(&0), "nothing predicts a row's first token");
            places.extend(row.targets.iter().map(|target| start + target - 1));
            ids.extend(row.targets.iter().map(|&target| row.ids[target]));
            start += row.ids.len();
        }
        (self.runtime.indices(places), self.runtime.indices(ids))
    }

    fn plain_layer(
        &self,
        adapter: Option<&Adapter>,
        layer: usize,
        x: &Tensor,
        pack: &Pack,
        prefix: Option<&KeysValues>,
    ) -> (Tensor, KeysValues) {
        let lora = adapter.map(|adapter| adapter.arrange(&adapter.layer_values(layer)));
        self.block(&self.layers[layer], lora.as_deref(), x, &pack.rope, |queries, own| {
            attention::packed(queries, own, &pack.lengths, prefix)
        })
    }
}

impl Backprop<'_> {
    /// Runs the tokens that later rows will continue.
    pub fn prefix(&self, ids: &[u32]) -> Prefix {
        let (pack, x) = self.decoder.pack(&[Row { ids, targets: Vec::new() }], 0);
        let mut shared = Vec::new();
        let (tape, output) = self.forward(x, &pack, None, |own| shared.push(own));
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
        let (shared, mut sums) = prefix.map(|p| (&p.shared[..], &mut p.gradients)).unzip();
        let (pack, x) = self.decoder.pack(rows, start);
        let (tape, output) = self.forward(x, &pack, shared, drop);

        let mut upstream = self.through_head(&output, rows, loss);
        for (layer, saved) in tape.into_iter().enumerate().rev() {
            let graph = self.graph(saved, layer, &pack, shared.map(|shared| &shared[layer]));
            let gradients = self.backward(layer, &graph.leaves, &[&graph.output * upstream]);
            if let Some(sums) = &mut sums {
                sums[layer].keys += &gradients[2];
                sums[layer].values += &gradients[3];
            }
            upstream = gradients[0].shallow_clone();
        }
    }

    /// Adds the gradient that reaches the adapter through a prefix.
    pub fn finish(&self, prefix: Prefix) {
        let mut upstream = prefix.output.zeros_like();
        for (layer, (saved, sums)) in
            prefix.tape.into_iter().zip(prefix.gradients).enumerate().rev()
        {
            let Graph { leaves, output, own } = self.graph(saved, layer, &prefix.pack, None);
            let roots = [output * upstream, own.keys * sums.keys, own.values * sums.values];
            upstream = self.backward(layer, &leaves, &roots).swap_remove(0);
        }
    }

    fn forward(
        &self,
        mut x: Tensor,
        pack: &Pack,
        shared: Option<&[KeysValues]>,
        mut keep: impl FnMut(KeysValues),
    ) -> (Vec<Saved>, Tensor) {
        let mut tape = Vec::new();
        for layer in 0..self.decoder.layers.len() {
            let prefix = shared.map(|shared| &shared[layer]);
            if self.keep != Keep::Graph {
                let (output, own) = no_grad(|| {
                    self.decoder.plain_layer(Some(self.adapter), layer, &x, pack, prefix)
                });
                keep(own);
                let place = if self.keep == Keep::Input { x.device() } else { Device::Cpu };
                tape.push(Saved::Input(std::mem::replace(&mut x, output).to(place)));
            } else {
                let graph = self.graph(Saved::Input(x), layer, pack, prefix);
                keep(graph.own.map(Tensor::detach));
                x = graph.output.detach();
                tape.push(Saved::Graph(graph));
            }
        }
        (tape, x)
    }

    fn graph(&self, saved: Saved, layer: usize, pack: &Pack, prefix: Option<&KeysValues>) -> Graph {
        let input = match saved {
            Saved::Graph(graph) => return graph,
            Saved::Input(input) => leaf(&input.to(self.decoder.runtime.device)),
        };
        let (values, prefix) =
            (leaf(&self.adapter.layer_values(layer)), prefix.map(|p| p.map(leaf)));
        let (output, own) = with_grad(|| {
            let (weights, lora) = (&self.decoder.layers[layer], self.adapter.arrange(&values));
            self.decoder.block(weights, Some(&lora), &input, &pack.rope, |queries, own| {
                attention::packed(queries, own, &pack.lengths, prefix.as_ref())
            })
        });
        let mut leaves = vec![input, values];
        leaves.extend(prefix.into_iter().flat_map(|prefix| [prefix.keys, prefix.values]));
        Graph { leaves, output, own }
    }

    /// The gradients of the roots' sum. The adapter's is also added to the buffer.
    fn backward(&self, layer: usize, leaves: &[Tensor], roots: &[Tensor]) -> Vec<Tensor> {
        let gradients = Tensor::run_backward(roots, leaves, false, false);
        let mut sum = self.adapter.part(self.gradient, layer);
        sum += &gradients[1];
        gradients
    }

    /// The gradient of the loss by the last layer's output.
    fn through_head(
        &self,
        output: &Tensor,
        rows: &[Row],
        loss: impl FnOnce(&Tensor) -> Tensor,
    ) -> Tensor {
        let derive = |root: Tensor, by: &Tensor| {
            Tensor::run_backward(&[root], &[by], false, false).swap_remove(0)
        };
        let (places, targets) = self.decoder.targets(rows);
        let states = leaf(&output.index_select(0, &places));
        let normed = self.decoder.final_norm(&states);
        let (logprobs, slopes) =
            self.decoder.target_logprobs_and_slopes(&normed.detach(), &targets);
        let logprobs = leaf(&logprobs);
        let by_logprobs = derive(loss(&logprobs), &logprobs);
        let by_normed = (slopes * by_logprobs.unsqueeze(1)).to_kind(normed.kind());
        output.zeros_like().index_add_(0, &places, &derive(normed * by_normed, &states))
    }
}

fn leaf(tensor: &Tensor) -> Tensor {
    tensor.detach().set_requires_grad(true)
}
