//! A small, seeded use of each operation at a model's own widths, forward and backward.

use std::fmt;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::{Device, Kind, Tensor};

use crate::angles::Angles;
use crate::attention::{KeysValues, Sequences};
use crate::fp8::Fp8;
use crate::kv_cache::{CacheShape, Span};
use crate::nf4::Nf4;
use crate::ops::{AdamWStep, Norm, Ops, Softmax};

/// No multiple of any tile.
const TOKENS: i64 = 19;
const EPS: f64 = 1e-2;

#[derive(Clone, Copy, Debug)]
pub struct Shapes {
    pub hidden: i64,
    /// The MLP's intermediate size.
    pub inner: i64,
    /// `[H, G, D]`
    pub heads: [i64; 3],
    /// Whether queries and keys have a norm for each head.
    pub head_norms: bool,
    pub vocabulary: i64,
    pub nf4: bool,
    pub fp8: bool,
    pub options: (Kind, Device),
}

/// Methods of [`Ops`] that are verified, and replaced, together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    RmsNorm,
    Rope,
    SwiGlu,
    Attention,
    Logprobs,
    Linear,
    Nf4,
    Fp8,
    AdamW,
    Sample,
    KvCache,
}

impl Shapes {
    pub(crate) fn operations(&self) -> impl Iterator<Item = Operation> {
        use Operation::*;
        [RmsNorm, Rope, SwiGlu, Attention, Logprobs, Linear, AdamW, Sample, KvCache]
            .into_iter()
            .chain(self.nf4.then_some(Nf4))
            .chain(self.fp8.then_some(Fp8))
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
            Self::Fp8 => "FP8 product",
            Self::AdamW => "AdamW",
            Self::Sample => "token sampling",
            Self::KvCache => "paged attention",
        })
    }
}

impl Operation {
    /// Its results, from inputs that are the same each time. Those in fp32 must agree closely.
    pub(crate) fn run(self, ops: &dyn Ops, shapes: &Shapes) -> Vec<Tensor> {
        let mut inputs = Inputs::new(shapes);
        match self {
            Self::RmsNorm => inputs.rms_norm(ops),
            Self::Rope => inputs.rope(ops),
            Self::SwiGlu => inputs.swiglu(ops),
            Self::Attention => {
                // On a GPU, one sequence is long enough for cuDNN.
                let long = if shapes.options.1.is_cuda() { 1100 } else { 70 };
                AttentionTrial::new(shapes, &[long, 1, TOKENS], 45).run(ops)
            }
            Self::Logprobs => inputs.logprobs(ops),
            Self::Linear => inputs.linear(ops),
            Self::Nf4 => inputs.nf4(ops),
            Self::Fp8 => inputs.fp8(ops),
            Self::AdamW => inputs.adamw(ops),
            Self::Sample => inputs.sample(ops),
            Self::KvCache => inputs.kv_cache(ops),
        }
    }
}

pub(crate) struct AttentionTrial {
    queries: Tensor,
    own: KeysValues,
    lengths: Vec<i64>,
    prefix: Option<KeysValues>,
    grad_out: Tensor,
}

impl AttentionTrial {
    pub(crate) fn new(shapes: &Shapes, lengths: &[i64], prefix: i64) -> Self {
        let (mut inputs, tokens) = (Inputs::new(shapes), lengths.iter().sum());
        let (queries, own) = inputs.projected(tokens);
        let prefix = (prefix > 0).then(|| inputs.projected(prefix).1);
        let grad_out = inputs.draw(&queries.size());
        Self { queries: queries.contiguous(), own, lengths: lengths.to_vec(), prefix, grad_out }
    }

    pub(crate) fn run(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let Self { queries, own, lengths, prefix, grad_out } = self;
        let sequences = Sequences { queries, own, lengths, prefix: prefix.as_ref() };
        let zeros = |x: &Tensor| x.zeros_like().to_kind(Kind::Float);
        let mut grad_prefix = prefix.as_ref().map(|prefix| prefix.map(zeros));
        let forward = ops.attention(sequences);
        let (grad_queries, grad_own) =
            ops.attention_backward(sequences, &forward, grad_out, grad_prefix.as_mut());
        let rest = grad_prefix.into_iter().chain([grad_own]).flat_map(|x| [x.keys, x.values]);
        let all = [forward.output, grad_queries].into_iter().chain(rest);
        all.map(|x| x.to_kind(queries.kind())).collect()
    }
}

struct Inputs<'a> {
    shapes: &'a Shapes,
    random: ChaCha8Rng,
}

impl<'a> Inputs<'a> {
    fn new(shapes: &'a Shapes) -> Self {
        Self { shapes, random: ChaCha8Rng::seed_from_u64(0) }
    }

    /// Uniform from -2 to 2, in fp32.
    fn draw_fp32(&mut self, shape: &[i64]) -> Tensor {
        let count = shape.iter().product();
        let numbers: Vec<f32> = (0..count).map(|_| self.random.random_range(-2.0..2.0)).collect();
        Tensor::from_slice(&numbers).view(shape).to(self.shapes.options.1)
    }

    fn draw(&mut self, shape: &[i64]) -> Tensor {
        self.draw_fp32(shape).to_kind(self.shapes.options.0)
    }

    /// Queries, keys and values as views into one projection, as a block has them.
    fn projected(&mut self, tokens: i64) -> (Tensor, KeysValues) {
        let [heads, groups, size] = self.shapes.heads;
        let all = self.draw(&[tokens, heads + 2 * groups, size]);
        let [keys, values] = [heads, heads + groups].map(|first| all.narrow(1, first, groups));
        (all.narrow(1, 0, heads), KeysValues { keys, values })
    }

    /// A few likely tokens in each row, as a trained model has.
    fn logits(&mut self, rows: i64) -> Tensor {
        let logits = self.draw_fp32(&[rows, self.shapes.vocabulary]);
        let stride = (self.shapes.vocabulary / 7).max(1);
        let _ = logits.slice(1, 0, None, stride).g_add_scalar_(18.0);
        logits.to_kind(self.shapes.options.0)
    }

    fn rms_norm(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let [x, residual, noise] = [(); 3].map(|()| self.draw(&[TOKENS, self.shapes.hidden]));
        let norm = Norm { weight: &self.draw(&[self.shapes.hidden]), eps: EPS };
        // Partly along the result, where the norm's own share of the gradient shows.
        let grad_out = noise + &x * norm.weight;
        let (sum, normed) = ops.add_rms_norm(x.copy(), &residual, norm);
        let grads =
            [None, Some(&residual)].map(|more| ops.rms_norm_backward(&x, norm, &grad_out, more));
        [sum, normed, ops.rms_norm(&x, norm)].into_iter().chain(grads).collect()
    }

    fn rope(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let size = self.shapes.heads[2];
        let (turns, weight) = (self.draw_fp32(&[TOKENS, size / 2]), self.draw(&[size]));
        let angles = Angles::new(turns.cos(), turns.sin(), self.shapes.options.0);
        let norm = self.shapes.head_norms.then_some(Norm { weight: &weight, eps: EPS });
        let (queries, own) = self.projected(TOKENS);
        let both_ways = |mut x: Tensor| {
            let out = ops.rope(&x, norm, &angles);
            ops.rope_backward(&mut x, norm, &angles, &(self.draw(&out.size()) + &out));
            [out, x]
        };
        // The values lie beside them, and must stay as they are.
        [queries, own.keys].into_iter().flat_map(both_ways).chain([own.values]).collect()
    }

    fn swiglu(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let gate_up = self.draw(&[TOKENS, 2 * self.shapes.inner]) * 3.0;
        let out = ops.swiglu(&gate_up);
        let (grad, again) = ops.swiglu_backward(gate_up, self.draw(&out.size()));
        vec![out, grad, again]
    }

    fn logprobs(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let (logits, weights) = (self.logits(3), self.draw_fp32(&[3, 2]));
        let last = self.shapes.vocabulary - 1;
        let targets = Tensor::from_slice(&[0, last / 2, last]).to(logits.device());
        let training = Softmax { gradient: true, ..Softmax::default() };
        let rl = Softmax { entropy: true, ..training };
        let weighted = Softmax { weights: Some(&weights), ..rl };
        let all = [Softmax::default(), training, rl, weighted];
        let results = |softmax: Softmax| {
            let mut logits = logits.copy();
            let found = ops.logprobs(&mut logits, &targets, softmax);
            [Some(found.logprobs), found.entropy, softmax.gradient.then_some(logits)]
        };
        let capped = Softmax { soft_cap: Some(30.0), ..weighted };
        all.into_iter().chain([capped]).flat_map(results).flatten().collect()
    }

    fn linear(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let [x, matrix] = [TOKENS, 64].map(|rows| self.draw(&[rows, self.shapes.hidden]));
        let (packed, onto) = (ops.pack_matrix(&matrix), self.draw(&[TOKENS, 64]) * 20.0);
        let both_layouts = |onto: Option<&Tensor>| {
            let packed = packed.as_ref().map(|packed| packed.apply(&x, onto.map(Tensor::copy)));
            let dense = ops.linear(&x, &matrix, onto.map(Tensor::copy));
            [packed.unwrap_or_else(|| dense.copy()), dense]
        };
        [None, Some(&onto)].into_iter().flat_map(both_layouts).collect()
    }

    fn nf4(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let shape = [TOKENS, 5 * Nf4::BLOCK];
        let mut matrix = Nf4::empty(shape, self.shapes.options).expect("it is small");
        matrix.fill(0, &self.draw(&shape));
        vec![ops.expand_nf4(&matrix)]
    }

    fn fp8(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let Shapes { hidden, inner, heads: [heads, groups, size], .. } = *self.shapes;
        let mut results = Vec::new();
        for width in [hidden, heads * size, inner] {
            let matrix = Fp8::quantize(&(self.draw(&[64, width]) * self.draw(&[64, 1])));
            results.push(ops.fp8_linear(&self.draw(&[TOKENS, width]), &matrix));
        }
        for width in [hidden, (heads + 2 * groups) * size, 2 * inner] {
            let matrix = Fp8::quantize(&(self.draw(&[width, 64]) * self.draw(&[width, 1])));
            results.push(ops.fp8_linear_backward(&self.draw(&[TOKENS, width]), &matrix));
        }
        // A number halfway between two FP8 values may go either way, so fp32's bound cannot hold.
        results.iter().map(|x| x.to_kind(Kind::BFloat16)).collect()
    }

    fn adamw(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let [values, gradient, mean, root] = [(); 4].map(|()| self.draw_fp32(&[5003]));
        let step = AdamWStep {
            clip: 0.7,
            mean_rate: 0.1,
            square_rate: 0.05,
            square_correction: 0.3,
            eps: EPS,
            decay: 0.9,
            step_size: 0.5,
        };
        let square = root.square();
        ops.adamw(&values, &gradient, [&mean, &square], step);
        vec![values, mean, square]
    }

    fn sample(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let drawn = ops.sample(&self.logits(3), 0.7, &[0.1, 0.5, 0.9]);
        let (ids, logprobs): (Vec<_>, Vec<_>) = drawn.iter().map(|&(id, x)| (id as f32, x)).unzip();
        vec![Tensor::from_slice(&ids) + 1.0, Tensor::from_slice(&logprobs)]
    }

    /// A prompt, and then sequences that share one, two and none of its pages.
    fn kv_cache(&mut self, ops: &dyn Ops) -> Vec<Tensor> {
        let Shapes { heads, options, .. } = *self.shapes;
        let shape = CacheShape { layers: 1, heads, pages: 7, options };
        let mut cache = ops.kv_cache(shape).expect("it is small");
        let span = |pages: &[u32], before, tokens| Span { pages: pages.to_vec(), before, tokens };
        let prefill = vec![span(&[4, 0, 2], 0, 130)];
        let decode = vec![
            span(&[4, 0, 2], 130, 1),
            span(&[3], 0, 2),
            span(&[4, 1, 6], 126, 3),
            span(&[4, 0, 5], 128, 1),
        ];
        let step = |spans: Vec<Span>| {
            let (queries, own) = self.projected(spans.iter().map(|span| span.tokens as i64).sum());
            cache.begin_step(&spans);
            let attended = cache.attend(0, &queries.contiguous(), &own);
            cache.copy_page(0, 1);
            attended
        };
        [prefill, decode].map(step).into()
    }
}
