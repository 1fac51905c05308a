//! Compares our CPU kernels with libtorch in fp32, on the same bf16 inputs. A test cannot skip
//! itself, so each one is ignored, and `scripts/test` asks for those that this CPU can run.
#![allow(clippy::unwrap_used)]

use arc_ops::kernels::{
    Attended, AttentionGradient, Fp32Kernels, Heads, Kernels, Memory, PAGE_TOKENS, PageTile,
    Queries,
};
use tch::{Device, Kind, Tensor};

/// Pseudo-random fp32 numbers within `±spread` that bf16 holds exactly. They depend only on `salt`.
fn random(shape: &[i64], spread: f64, salt: f64) -> Tensor {
    let indices = Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu));
    let uniform = ((indices + salt).sin() * 43_758.545).remainder(1.0) * 2.0 - 1.0;
    round_to_bf16(uniform * spread).view(shape).set_requires_grad(true)
}

fn round_to_bf16(tensor: Tensor) -> Tensor {
    tensor.to_kind(Kind::BFloat16).to_kind(Kind::Float)
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.detach().reshape(-1).try_into().unwrap()
}

/// An fp32 tensor's numbers as the bits of bf16, which the kernels take.
fn bits(tensor: &Tensor) -> Vec<u16> {
    floats(tensor).iter().map(|number| (number.to_bits() >> 16) as u16).collect()
}

/// The inverse of [`bits`], as a flat tensor.
fn from_bits(bits: &[u16]) -> Tensor {
    let numbers: Vec<f32> =
        bits.iter().map(|bits| f32::from_bits(u32::from(*bits) << 16)).collect();
    Tensor::from_slice(&numbers)
}

/// The largest relative error of any row. The mean norm is added to each row's own norm, so that a
/// row near zero does not dominate.
fn worst_row_error(actual: &Tensor, expected: &Tensor) -> f64 {
    let norms = |rows: &Tensor| rows.square().sum_dim_intlist(-1, false, None).sqrt();
    let errors = norms(&(actual.reshape_as(expected) - expected));
    (errors / (norms(expected) + norms(expected).mean(None))).max().double_value(&[])
}

/// Rounding the result to bf16 causes an error of up to 0.004 by itself.
#[track_caller]
fn assert_near(actual: &[u16], expected: &Tensor) {
    let error = worst_row_error(&from_bits(actual), expected);
    assert!(error < 0.005, "{error}");
}

/// Autograd's gradients of `inputs`, where `upstream` is the gradient of `output`.
fn gradients(output: &Tensor, upstream: &Tensor, inputs: &[&Tensor]) -> Vec<Tensor> {
    Tensor::run_backward(&[output * upstream], inputs, false, false)
}

/// The inputs of causal attention for `T` tokens that follow some earlier tokens.
struct AttentionInputs {
    /// `[T, H, D]`
    queries: Tensor,
    /// `[earlier + T, G, D]`
    keys: Tensor,
    /// `[earlier + T, G, D]`
    values: Tensor,
    /// The gradient of the output, `[T, H, D]`.
    upstream: Tensor,
    /// `[T, earlier + T]`
    mask: Tensor,
}

impl AttentionInputs {
    fn new(shape: Heads, tokens: i64, earlier: i64) -> Self {
        let query_shape = [tokens, shape.heads as i64, shape.size as i64];
        let key_shape = [earlier + tokens, shape.groups as i64, shape.size as i64];
        Self {
            queries: random(&query_shape, 3.0, 0.1),
            keys: random(&key_shape, 2.0, 0.2),
            values: random(&key_shape, 2.0, 0.3),
            upstream: random(&query_shape, 1.0, 0.4),
            mask: Tensor::ones([tokens, earlier + tokens], (Kind::Bool, Device::Cpu)).tril(earlier),
        }
    }

    /// libtorch's output when it computes in `kind`, and the gradients of queries, keys and values.
    fn libtorch(&self, kind: Kind) -> (Tensor, Vec<Tensor>) {
        let heads_first = |x: &Tensor| x.to_kind(kind).transpose(0, 1).unsqueeze(0);
        let output = Tensor::scaled_dot_product_attention(
            &heads_first(&self.queries),
            &heads_first(&self.keys),
            &heads_first(&self.values),
            Some(&self.mask),
            0.0,
            false,
            None,
            true,
        );
        let output = output.squeeze_dim(0).transpose(0, 1).to_kind(Kind::Float);
        let grads = gradients(&output, &self.upstream, &[&self.queries, &self.keys, &self.values]);
        (output, grads)
    }
}

#[test]
#[ignore = "needs AVX-512 with bf16"]
fn attention_and_its_gradient_match_libtorch_on_both_sides_of_every_tile_and_block() {
    assert_attention_matches(Heads { heads: 9, groups: 3, size: 64 }, 300, 0);
    assert_attention_matches(Heads { heads: 5, groups: 1, size: 128 }, 33, 250);
    assert_attention_matches(Heads { heads: 2, groups: 2, size: 32 }, 1, 64);
    assert_attention_matches(Heads { heads: 6, groups: 2, size: 96 }, 65, 63);
    assert_attention_matches(Heads { heads: 3, groups: 3, size: 64 }, 2, 0);
}

fn assert_attention_matches(shape: Heads, tokens: i64, earlier: i64) {
    let kernels = Kernels::detect().unwrap();
    let inputs = AttentionInputs::new(shape, tokens, earlier);
    let (expected, exact_grads) = inputs.libtorch(Kind::Float);
    let (_, bf16_grads) = inputs.libtorch(Kind::BFloat16);
    let queries = bits(&inputs.queries);
    let keys = bits(&inputs.keys);
    let values = bits(&inputs.values);

    // The memory first holds wrong keys and values after its first token, and a clone keeps those.
    // Neither may show in the result.
    let mut memory = Memory::new(shape.groups, shape.size);
    let one_token = shape.groups * shape.size;
    memory.extend(&[&keys[..one_token], &values].concat(), &[&values[..one_token], &keys].concat());
    let _clone = memory.clone();
    memory.truncate(1);
    memory.extend(&keys[one_token..], &values[one_token..]);

    let mut out = vec![0; queries.len()];
    let mut log_sums = vec![0.0; queries.len() / shape.size];
    let sequences = [Queries { tokens: tokens as usize, memory: &memory }];
    kernels.attend(shape, &sequences, &queries, &mut out, &mut log_sums);
    assert_near(&out, &expected);

    let mut grad_queries = vec![0; queries.len()];
    let mut grad_keys = vec![0; keys.len()];
    let mut grad_values = vec![0; values.len()];
    kernels.attention_gradient(
        shape,
        Attended {
            queries: &queries,
            keys: &keys,
            values: &values,
            out: &out,
            log_sums: &log_sums,
        },
        &bits(&inputs.upstream),
        AttentionGradient {
            queries: &mut grad_queries,
            keys: &mut grad_keys,
            values: &mut grad_values,
        },
    );

    // The gradient starts from the rounded output, so the measure is libtorch's own error in bf16.
    for (index, grad) in [grad_queries, grad_keys, grad_values].iter().enumerate() {
        let exact = exact_grads[index].flatten(1, 2);
        let our_error = worst_row_error(&from_bits(grad), &exact);
        let libtorch_error = worst_row_error(&bf16_grads[index], &exact);
        eprintln!("a gradient differs by {our_error:.4}, and libtorch's by {libtorch_error:.4}");
        assert!(our_error < 1.25 * libtorch_error + 1e-3);
    }
}

#[test]
#[ignore = "needs AVX-512 with bf16"]
fn rms_norm_swiglu_and_matmul_match_libtorch() {
    let kernels = Kernels::detect().unwrap();
    let x = random(&[203, 448], 6.0, 0.1);
    let weight = random(&[448], 2.0, 0.2);
    let upstream = random(&[203, 448], 1.0, 0.3);
    let mut out = vec![0; x.numel()];

    let normed = x.rms_norm([448], Some(&weight), 1e-5);
    kernels.norm(&bits(&x), &bits(&weight), 1e-5, &mut out);
    assert_near(&out, &normed);
    // This gradient lies mostly along the output, where the normalisation's own term matters most.
    let grad_normed = round_to_bf16(&upstream + normed.detach());
    kernels.norm_gradient(&bits(&x), &bits(&weight), 1e-5, &bits(&grad_normed), &mut out);
    assert_near(&out, &gradients(&normed, &grad_normed, &[&x])[0]);

    let gated = x.narrow(1, 0, 224).silu() * x.narrow(1, 224, 224);
    kernels.gate(&bits(&x), 224, &mut out[..gated.numel()]);
    assert_near(&out[..gated.numel()], &gated);
    let grad_gated = upstream.narrow(1, 0, 224);
    kernels.gate_gradient(&bits(&x), 224, &bits(&grad_gated), &mut out);
    assert_near(&out, &gradients(&gated, &grad_gated, &[&x])[0]);

    let matrix = random(&[96, 448], 1.0, 0.4);
    kernels.apply(&kernels.matrix(&bits(&matrix), 448), &bits(&x), &mut out[..203 * 96]);
    assert_near(&out[..203 * 96], &x.mm(&matrix.tr()));
}

#[test]
#[ignore = "needs AVX-512 with bf16"]
fn scores_and_draws_follow_the_softmax() {
    let kernels = Kernels::detect().unwrap();
    let logits = random(&[4, 992], 12.0, 0.1);
    let targets = [0, 17, 500, 991];
    let expected =
        logits.log_softmax(-1, None).gather(1, &Tensor::from_slice(&targets).unsqueeze(1), false);

    // The kernel overwrites the logits with their gradient.
    let mut grad_logits = bits(&logits);
    let mut logprobs = [0.0; 4];
    kernels.score(&mut grad_logits, &targets, &mut logprobs);
    assert!(Tensor::from_slice(&logprobs).allclose(&expected.view(-1), 0.0, 1e-4, false));
    assert_near(&grad_logits, &gradients(&expected, &expected.ones_like(), &[&logits])[0]);

    // Evenly spaced uniform numbers give each token its share of the draws, to within one draw.
    let uniforms: Vec<f32> = (0..5000).map(|index| (index as f32 + 0.5) / 5000.0).collect();
    let drawn = kernels.draw(&bits(&logits.get(0)).repeat(uniforms.len()), 0.7, &uniforms);
    let logprobs = floats(&(logits.get(0).detach() / 0.7).log_softmax(-1, None));
    assert!(drawn.iter().all(|&(id, logprob)| (logprob - logprobs[id as usize]).abs() < 1e-4));
    for (id, logprob) in logprobs.iter().enumerate() {
        let count = drawn.iter().filter(|(drawn_id, _)| *drawn_id as usize == id).count();
        assert!((count as f32 - 5000.0 * logprob.exp()).abs() < 1.1, "token {id}");
    }
}

#[test]
#[ignore = "needs AVX2"]
fn fp32_products_and_attention_hold_for_sizes_that_fill_no_tile() {
    let kernels = Fp32Kernels::detect().unwrap();
    for (query_count, key_count) in [(1, 1), (2, 7), (3, 64), (5, 131), (50, 70)] {
        let queries = random(&[query_count, 96], 2.0, 0.1);
        let keys = random(&[key_count, 96], 2.0, 0.2);
        let values = random(&[key_count, 96], 2.0, 0.3);

        let scores = queries.mm(&keys.tr());
        let mut out = vec![f32::NAN; (query_count * key_count) as usize];
        kernels.apply(&floats(&keys), 96, &floats(&queries), &mut out);
        assert!(worst_row_error(&Tensor::from_slice(&out), &scores) < 1e-5);

        // Every query is at the last position, and so sees every key.
        let pages = (key_count as usize).div_ceil(PAGE_TOKENS);
        let last_position = key_count as usize - 1;
        let tile = PageTile {
            pages: (0..pages as u32).collect(),
            first_key: 0,
            tokens: (0..query_count as usize).map(|token| (token, last_position)).collect(),
        };
        let in_whole_pages = |tensor: &Tensor| {
            let mut padded = floats(tensor);
            padded.resize(pages * PAGE_TOKENS * 96, 0.0);
            padded
        };
        let paged_keys = in_whole_pages(&keys);
        let paged_values = in_whole_pages(&values);

        let expected = (scores / 96f64.sqrt()).softmax(-1, None).mm(&values);
        let shape = Heads { heads: 1, groups: 1, size: 96 };
        let mut out = floats(&queries);
        kernels.attend_pages(
            shape,
            [&paged_keys, &paged_values],
            &[tile],
            &floats(&queries),
            &mut out,
        );
        assert!(worst_row_error(&Tensor::from_slice(&out), &expected) < 1e-5);
    }
}
