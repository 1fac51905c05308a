//! The trials of the start-up check. A trial runs one operation, forward and backward, on a few
//! seeded random tokens at the model's own widths. `verify.rs` compares the results of two
//! implementations.

use std::fmt;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::{Device, Kind, Tensor};

use crate::angles::Angles;
use crate::attention::{KeysValues, Sequences};
use crate::fp8::Fp8;
use crate::kv_cache::{CacheShape, KvCache, Span};
use crate::nf4::Nf4;
use crate::ops::{AdamWStep, LoraMatrices, Norm, Ops, Softmax};

/// The tokens in a trial. No kernel's tile size divides this number.
const TOKENS: i64 = 19;
const EPS: f64 = 1e-2;

/// What the trials need to know about a model.
#[derive(Clone, Copy, Debug)]
pub struct Shapes {
    /// The hidden size.
    pub hidden: i64,
    /// The MLP's intermediate size.
    pub inner: i64,
    /// `[H, G, D]`
    pub heads: [i64; 3],
    /// Whether queries and keys have a norm for each head.
    pub head_norms: bool,
    pub vocabulary: i64,
    /// Whether the model has weights in NF4.
    pub nf4: bool,
    /// Whether the model has weights in FP8.
    pub fp8: bool,
    /// Whether the sampler's KV cache is in FP8.
    pub fp8_cache: bool,
    /// The model's dtype and device.
    pub options: (Kind, Device),
}

/// A set of [`Ops`] methods that share one trial, and that fall back to their plain twins together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    RmsNorm,
    Rope,
    SwiGlu,
    Attention,
    Logprobs,
    Linear,
    Nf4,
    Nf4Product,
    Fp8,
    Lora,
    AdamW,
    Sample,
    KvCache,
}

impl Shapes {
    /// The operations that the model uses, on an implementation that has or lacks decoding kernels.
    pub(crate) fn operations(&self, has_decoding_kernels: bool) -> impl Iterator<Item = Operation> {
        use Operation::*;
        [RmsNorm, Rope, SwiGlu, Attention, Logprobs, Linear, AdamW, Sample, KvCache]
            .into_iter()
            .chain(self.nf4.then_some(Nf4))
            .chain(self.fp8.then_some(Fp8))
            .chain((self.nf4 && has_decoding_kernels).then_some(Nf4Product))
            .chain(has_decoding_kernels.then_some(Lora))
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RmsNorm => "RMSNorm",
            Self::Rope => "rotary embedding",
            Self::SwiGlu => "SwiGLU",
            Self::Attention => "attention",
            Self::Logprobs => "log-softmax",
            Self::Linear => "matrix product",
            Self::Nf4 => "NF4 expansion",
            Self::Nf4Product => "NF4 product",
            Self::Fp8 => "FP8 product",
            Self::Lora => "LoRA product",
            Self::AdamW => "AdamW",
            Self::Sample => "token sampling",
            Self::KvCache => "paged attention",
        })
    }
}

impl Operation {
    /// Runs the operation on `ops`, with the same inputs in every call, and returns all its
    /// results. A result in fp32 is held to a tighter tolerance than a result in any other dtype.
    pub(crate) fn run_trial(self, ops: &dyn Ops, shapes: &Shapes) -> Vec<Tensor> {
        let mut inputs = Inputs::new(shapes);
        match self {
            Self::RmsNorm => inputs.rms_norm(ops),
            Self::Rope => inputs.rope(ops),
            Self::SwiGlu => inputs.swiglu(ops),
            Self::Attention => {
                // On a GPU, the first sequence is long enough to go to cuDNN.
                let (_, device) = shapes.options;
                let longest = if device.is_cuda() { 1100 } else { 70 };
                let prefix_length = 45;
                AttentionTrial::new(shapes, &[longest, 1, TOKENS], prefix_length).run(ops)
            }
            Self::Logprobs => inputs.logprobs(ops),
            Self::Linear => inputs.linear(ops),
            Self::Nf4 => inputs.nf4(ops),
            Self::Nf4Product => inputs.nf4_product(ops),
            Self::Fp8 => inputs.fp8(ops),
            Self::Lora => inputs.lora(ops),
            Self::AdamW => inputs.adamw(ops),
            Self::Sample => inputs.sample(ops),
            Self::KvCache => inputs.kv_cache(ops),
        }
    }
}

/// The inputs of attention's trial. They are kept so that backends can also be timed on them.
pub(crate) struct AttentionTrial {
    /// `[T, H, D]`
    queries: Tensor,
    own: KeysValues,
    lengths: Vec<i64>,
    prefix: Option<KeysValues>,
    /// `[T, H, D]`
    grad_out: Tensor,
}

impl AttentionTrial {
    /// Sequences of the given `lengths`, which share a prefix unless `prefix_length` is 0.
    pub(crate) fn new(shapes: &Shapes, lengths: &[i64], prefix_length: i64) -> Self {
        let mut inputs = Inputs::new(shapes);
        let (queries, own) = inputs.draw_qkv(lengths.iter().sum());
        let prefix = (prefix_length > 0).then(|| inputs.draw_qkv(prefix_length).1);
        let grad_out = inputs.draw(&queries.size());
        Self { queries: queries.contiguous(), own, lengths: lengths.to_vec(), prefix, grad_out }
    }

    /// Returns the output and all gradients, in the model's dtype.
    pub(crate) fn run(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let Self { queries, own, lengths, prefix, grad_out } = self;
        let sequences = Sequences { queries, own, lengths, prefix: prefix.as_ref() };
        let fp32_zeros = |x: &Tensor| x.zeros_like().to_kind(Kind::Float);
        let mut grad_prefix = prefix.as_ref().map(|prefix| prefix.map(fp32_zeros));

        let forward = ops.attention(sequences);
        let (grad_queries, grad_own) =
            ops.attention_backward(sequences, &forward, grad_out, grad_prefix.as_mut());

        let mut results = vec![forward.output, grad_queries];
        if let Some(grad_prefix) = grad_prefix {
            results.extend([grad_prefix.keys, grad_prefix.values]);
        }
        results.extend([grad_own.keys, grad_own.values]);
        results.into_iter().map(|result| result.to_kind(queries.kind())).collect()
    }
}

/// A seeded source of random inputs. Each method that takes `ops` is one operation's trial.
struct Inputs<'a> {
    shapes: &'a Shapes,
    kind: Kind,
    device: Device,
    random: ChaCha8Rng,
}

impl<'a> Inputs<'a> {
    fn new(shapes: &'a Shapes) -> Self {
        let (kind, device) = shapes.options;
        Self { shapes, kind, device, random: ChaCha8Rng::seed_from_u64(0) }
    }

    /// Uniform numbers from -2 to 2, in fp32.
    fn draw_fp32(&mut self, shape: &[i64]) -> Tensor {
        let count = shape.iter().product();
        let numbers: Vec<f32> = (0..count).map(|_| self.random.random_range(-2.0..2.0)).collect();
        Tensor::from_slice(&numbers).view(shape).to(self.device)
    }

    /// Uniform numbers from -2 to 2, in the model's dtype.
    fn draw(&mut self, shape: &[i64]) -> Tensor {
        self.draw_fp32(shape).to_kind(self.kind)
    }

    /// Queries, keys and values as views into one fused projection, as a decoder block has them.
    fn draw_qkv(&mut self, tokens: i64) -> (Tensor, KeysValues) {
        let [heads, groups, head_size] = self.shapes.heads;
        let projection = self.draw(&[tokens, heads + 2 * groups, head_size]);
        let keys = projection.narrow(1, heads, groups);
        let values = projection.narrow(1, heads + groups, groups);
        let queries = projection.narrow(1, 0, heads);
        (queries, KeysValues { keys, values })
    }

    /// `[rows, vocabulary]` logits with a few likely tokens in each row, as a trained model gives.
    fn draw_logits(&mut self, rows: i64) -> Tensor {
        let logits = self.draw_fp32(&[rows, self.shapes.vocabulary]);
        let stride = (self.shapes.vocabulary / 7).max(1);
        let _ = logits.slice(1, 0, None, stride).g_add_scalar_(18.0);
        logits.to_kind(self.kind)
    }

    fn draw_nf4(&mut self, rows: i64, columns: i64) -> Nf4 {
        let mut matrix = Nf4::empty([rows, columns], self.shapes.options)
            .expect("the trial's small matrix fits in memory");
        // Each block gets a scale of its own.
        let blocks = rows * columns / Nf4::BLOCK;
        matrix.fill(0, &(self.draw(&[blocks, Nf4::BLOCK]) * self.draw(&[blocks, 1])));
        matrix
    }

    /// An FP8 matrix whose rows have different scales.
    fn draw_fp8(&mut self, rows: i64, columns: i64) -> Fp8 {
        Fp8::quantize(&(self.draw(&[rows, columns]) * self.draw(&[rows, 1])))
    }

    fn rms_norm(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let shape = [TOKENS, self.shapes.hidden];
        let x = self.draw(&shape);
        let residual = self.draw(&shape);
        let noise = self.draw(&shape);
        let weight = self.draw(&[self.shapes.hidden]);
        let norm = Norm { weight: &weight, eps: EPS };
        // The gradient partly points along the output. A purely random one would hide an error in
        // the term that comes from the normalisation itself.
        let grad_out = noise + &x * norm.weight;

        let (sum, normed_sum) = ops.add_rms_norm(x.copy(), &residual, norm);
        let grad = ops.rms_norm_backward(&x, norm, &grad_out, None);
        let grad_with_residual = ops.rms_norm_backward(&x, norm, &grad_out, Some(&residual));
        let normed = ops.rms_norm(&x, norm);
        vec![sum, normed_sum, normed, grad, grad_with_residual]
    }

    fn rope(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let [_, _, head_size] = self.shapes.heads;
        let radians = self.draw_fp32(&[TOKENS, head_size / 2]);
        let weight = self.draw(&[head_size]);
        let angles = Angles::new(radians.cos(), radians.sin(), self.kind);
        let norm = self.shapes.head_norms.then_some(Norm { weight: &weight, eps: EPS });
        let (queries, own) = self.draw_qkv(TOKENS);

        let key_weight = -&weight;
        let key_norm = norm.map(|norm| Norm { weight: &key_weight, ..norm });
        let together = ops.rope_queries_and_keys([&queries, &own.keys], [norm, key_norm], &angles);

        let mut results = Vec::from(together);
        for mut x in [queries, own.keys] {
            let out = ops.rope(&x, norm, &angles);
            let grad_out = self.draw(&out.size()) + &out;
            ops.rope_backward(&mut x, norm, &angles, &grad_out);
            results.extend([out, x]);
        }
        // The values share a buffer with the queries and keys, and must not have been overwritten.
        results.push(own.values);
        results
    }

    fn swiglu(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let gate_up = self.draw(&[TOKENS, 2 * self.shapes.inner]) * 3.0;
        let out = ops.swiglu(&gate_up);
        let (grad, recomputed) = ops.swiglu_backward(gate_up, self.draw(&out.size()));
        vec![out, grad, recomputed]
    }

    fn logprobs(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let logits = self.draw_logits(3);
        let weights = self.draw_fp32(&[3, 2]);
        let last_id = self.shapes.vocabulary - 1;
        let targets = Tensor::from_slice(&[0, last_id / 2, last_id]).to(logits.device());

        let forward_only = Softmax::default();
        let with_gradient = Softmax { gradient: true, ..forward_only };
        let with_entropy = Softmax { entropy: true, ..with_gradient };
        let weighted = Softmax { weights: Some(&weights), ..with_entropy };
        let soft_capped = Softmax { soft_cap: Some(30.0), ..weighted };

        let mut results = Vec::new();
        for softmax in [forward_only, with_gradient, with_entropy, weighted, soft_capped] {
            let mut logits = logits.copy();
            let output = ops.logprobs(&mut logits, &targets, softmax);
            results.push(output.logprobs);
            results.extend(output.entropy);
            if softmax.gradient {
                results.push(logits);
            }
        }
        results
    }

    fn linear(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let x = self.draw(&[TOKENS, self.shapes.hidden]);
        let matrix = self.draw(&[64, self.shapes.hidden]);
        let packed = ops.pack_matrix(&matrix);
        let addend = self.draw(&[TOKENS, 64]) * 20.0;

        let mut results = Vec::new();
        for onto in [None, Some(&addend)] {
            let from_packed =
                packed.as_ref().map(|packed| packed.apply(&x, onto.map(Tensor::copy)));
            let from_dense = ops.linear(&x, &matrix, onto.map(Tensor::copy));
            // Without a packed layout the dense result stands in, so that all lists line up.
            results.push(from_packed.unwrap_or_else(|| from_dense.copy()));
            results.push(from_dense);
        }
        results
    }

    fn nf4(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        vec![ops.expand_nf4(&self.draw_nf4(TOKENS, 5 * Nf4::BLOCK))]
    }

    /// The kernel splits the inputs of the wide matrix among its programs, but not those of the
    /// narrow one.
    fn nf4_product(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let outputs = 80;
        let wide = (self.shapes.hidden / Nf4::BLOCK).max(3) * Nf4::BLOCK;

        let mut results = Vec::new();
        for inputs in [Nf4::BLOCK, wide] {
            let matrix = self.draw_nf4(outputs, inputs);
            let x = self.draw(&[TOKENS, inputs]);
            let addend = self.draw(&[TOKENS, outputs]) * 20.0;
            results.extend([None, Some(addend)].map(|onto| ops.nf4_linear(&x, &matrix, onto)));
        }
        results
    }

    fn lora(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let Shapes { hidden, inner, .. } = *self.shapes;
        let x = self.draw(&[TOKENS, hidden]);
        let residual = self.draw(&[TOKENS, hidden]);
        let weight = self.draw(&[hidden]);
        let gate_up = self.draw(&[TOKENS, 2 * inner]);

        // A rank that takes one of the kernels' tiles, and a part of the next.
        let rank = 40;
        let from_hidden = self.draw(&[rank, hidden]);
        let from_inner = self.draw(&[rank, inner]);
        let to_hidden = self.draw(&[hidden, rank]);
        let to_gate_up = self.draw(&[2 * inner, rank]);

        let output_lora = LoraMatrices { down: &from_hidden, up: &to_hidden };
        let gate_up_lora = LoraMatrices { down: &from_hidden, up: &to_gate_up };
        let down_lora = LoraMatrices { down: &from_inner, up: &to_hidden };
        let norm = Norm { weight: &weight, eps: EPS };
        let (sum, normed) = ops.add_rms_norm_with_lora(x.copy(), &residual, norm, gate_up_lora);
        let gated = ops.swiglu_with_lora(&gate_up, down_lora);
        let alone = ops.with_lora(x, output_lora);
        vec![sum, normed.x, normed.term, gated.x, gated.term, alone.term]
    }

    fn fp8(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let Shapes { hidden, inner, heads: [heads, groups, head_size], .. } = *self.shapes;
        let input_widths = [hidden, heads * head_size, inner];
        let output_widths = [hidden, (heads + 2 * groups) * head_size, 2 * inner];

        let mut results = Vec::new();
        for width in input_widths {
            let matrix = self.draw_fp8(64, width);
            results.push(ops.fp8_linear(&self.draw(&[TOKENS, width]), &matrix));
        }
        for width in output_widths {
            let matrix = self.draw_fp8(width, 64);
            results.push(ops.fp8_linear_backward(&self.draw(&[TOKENS, width]), &matrix));
        }

        // A number halfway between two FP8 values may round either way, which fp32's tolerance does
        // not allow for. The cast selects bf16's tolerance.
        results.iter().map(|result| result.to_kind(Kind::BFloat16)).collect()
    }

    fn adamw(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let shape = [5003];
        let values = self.draw_fp32(&shape);
        let gradient = self.draw_fp32(&shape);
        let mean = self.draw_fp32(&shape);
        let root = self.draw_fp32(&shape);
        let square = root.square();
        let step = AdamWStep {
            clip: 0.7,
            mean_rate: 0.1,
            square_rate: 0.05,
            square_correction: 0.3,
            eps: EPS,
            decay: 0.9,
            step_size: 0.5,
        };

        ops.adamw(&values, &gradient, [&mean, &square], step);
        vec![values, mean, square]
    }

    fn sample(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let logits = self.draw_logits(3);
        let uniform = [0.1, 0.5, 0.9];
        let mut sampled = ops.sample(&logits, 0.7, &uniform);
        sampled.extend(ops.sample(&logits, 0.0, &uniform));

        let ids: Vec<f32> = sampled.iter().map(|&(id, _)| id as f32).collect();
        let logprobs: Vec<f32> = sampled.iter().map(|&(_, logprob)| logprob).collect();
        // Adding 1 keeps the relative error defined even if every id is 0.
        vec![Tensor::from_slice(&ids) + 1.0, Tensor::from_slice(&logprobs)]
    }

    /// Prefills a prompt, and then decodes it beside sequences that share none, one and two of its
    /// pages.
    fn kv_cache(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let Shapes { heads, options, fp8_cache, .. } = *self.shapes;
        let shape = CacheShape { layers: 1, heads, pages: 7, options, fp8: fp8_cache };
        let mut cache = ops.kv_cache(shape).expect("the trial's small cache fits in memory");

        let prefill = [Span { pages: vec![4, 0, 2], before: 0, tokens: 130 }];
        let decode = [
            Span { pages: vec![4, 0, 2], before: 130, tokens: 1 },
            Span { pages: vec![3], before: 0, tokens: 2 },
            Span { pages: vec![4, 1, 6], before: 126, tokens: 3 },
            Span { pages: vec![4, 0, 5], before: 128, tokens: 1 },
        ];
        vec![self.cache_step(&mut *cache, &prefill), self.cache_step(&mut *cache, &decode)]
    }

    /// Attends one step, and then copies page 0 to page 1, which the decoding step reads.
    fn cache_step(&mut self, cache: &mut dyn KvCache, spans: &[Span]) -> Tensor {
        let tokens = spans.iter().map(|span| span.tokens as i64).sum();
        let (mut queries, mut own) = self.draw_qkv(tokens);
        if self.shapes.fp8_cache {
            // Keys far beyond E4M3's range, and a different scale for each token and head.
            let [_, groups, _] = self.shapes.heads;
            own.keys *= self.draw(&[tokens, groups, 1]) * 512.0;
            own.values *= self.draw(&[tokens, groups, 1]);
            queries /= 1024.0;
        }

        cache.begin_step(spans);
        let attended = cache.attend(0, &queries.contiguous(), &own);
        cache.copy_page(0, 1);
        attended
    }
}
