//! Checks the plain twins, which are the reference for every fused operation, against textbook
//! formulas and autograd.
#![allow(clippy::unwrap_used)]

use arc_ops::{Angles, AttentionBackend, Fp8, KeysValues, Norm, Ops, Plain, Sequences, Softmax};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::{Device, Kind, Tensor};

const PLAIN: Plain = Plain(AttentionBackend::Unfused);
const EPS: f64 = 0.1;

/// Seeded uniform numbers from -2 to 2, in fp32.
fn random(shape: &[i64], seed: u64) -> Tensor {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let numbers = (0..shape.iter().product()).map(|_: i64| random.random_range(-2f32..2.0));
    Tensor::from_slice(&numbers.collect::<Vec<_>>()).view(shape)
}

/// Evaluates `formula` in fp64. Returns the result, and each input's gradient given `grad_out`.
fn autograd<const N: usize>(
    inputs: [&Tensor; N],
    grad_out: &Tensor,
    formula: impl Fn(&[Tensor; N]) -> Tensor,
) -> (Tensor, Vec<Tensor>) {
    let inputs = inputs.map(|x| x.to_kind(Kind::Double).set_requires_grad(true));
    let out = formula(&inputs);
    let gradients = Tensor::run_backward(&[(&out * grad_out).sum(None)], &inputs, false, false);
    (out.detach(), gradients)
}

fn relative_error(actual: &Tensor, expected: &Tensor) -> f64 {
    assert_eq!(actual.size(), expected.size());
    ((actual - expected).norm() / expected.norm()).double_value(&[])
}

#[track_caller]
fn assert_near(actual: &Tensor, expected: &Tensor) {
    let error = relative_error(actual, expected);
    assert!(error < 1e-5, "{error}");
}

fn textbook_rms_norm(x: &Tensor, weight: &Tensor) -> Tensor {
    x / (x.square().mean_dim(-1, true, None) + EPS).sqrt() * weight
}

#[test]
fn rms_norm_with_a_residual_and_its_gradient_match_autograd() {
    let x = random(&[7, 45], 0);
    let residual = random(&[7, 45], 1);
    let grad_out = random(&[7, 45], 2);
    let grad_residual = random(&[7, 45], 3);
    let norm = Norm { weight: &random(&[45], 4), eps: EPS };
    let (expected, gradients) =
        autograd([&x], &grad_out, |[x]| textbook_rms_norm(&(x + &residual), norm.weight));

    let (sum, out) = PLAIN.add_rms_norm(x.copy(), &residual, norm);
    assert_near(&out, &expected);

    let grad = PLAIN.rms_norm_backward(&sum, norm, &grad_out, Some(&grad_residual));
    assert_near(&grad, &(&gradients[0] + grad_residual));
}

#[test]
fn the_rotary_embedding_is_a_product_of_complex_numbers() {
    let mut x = random(&[7, 3, 10], 0);
    let grad_out = random(&[7, 3, 10], 1);
    let radians = random(&[7, 5], 2);
    let weight = random(&[10], 3);
    let (expected, gradients) = autograd([&x], &grad_out, |[x]| {
        let halves = textbook_rms_norm(x, &weight).chunk(2, 2);
        let radians = radians.to_kind(Kind::Double).unsqueeze(1);
        let rotation = Tensor::polar(&radians.ones_like(), &radians);
        let rotated = Tensor::complex(&halves[0], &halves[1]) * rotation;
        Tensor::cat(&[rotated.real(), rotated.imag()], 2)
    });

    let angles = Angles::new(radians.cos(), radians.sin(), Kind::Float);
    let norm = Some(Norm { weight: &weight, eps: EPS });
    assert_near(&PLAIN.rope(&x, norm, &angles), &expected);

    PLAIN.rope_backward(&mut x, norm, &angles, &grad_out);
    assert_near(&x, &gradients[0]);
}

#[test]
fn swiglu_and_its_gradient_match_autograd() {
    let gate_up = random(&[7, 22], 0);
    let grad_out = random(&[7, 11], 1);
    let (expected, gradients) = autograd([&gate_up], &grad_out, |[gate_up]| {
        let halves = gate_up.chunk(2, 1);
        &halves[0] * halves[0].sigmoid() * &halves[1]
    });

    assert_near(&PLAIN.swiglu(&gate_up), &expected);

    let (grad, recomputed) = PLAIN.swiglu_backward(gate_up, grad_out);
    assert_near(&grad, &gradients[0]);
    assert_near(&recomputed, &expected);
}

#[test]
fn logprobs_and_entropies_match_autograd_with_and_without_a_soft_cap() {
    let targets = Tensor::from_slice(&[0i64, 17, 100]);
    let weights = random(&[3, 2], 1);
    for soft_cap in [None, Some(5.0)] {
        let mut logits = random(&[3, 101], 0) * 4.0;
        let (expected, gradients) = autograd([&logits], &weights, |[logits]| {
            let capped = soft_cap.map_or(logits.shallow_clone(), |cap| (logits / cap).tanh() * cap);
            let probabilities = capped.softmax(1, None);
            let logprobs = probabilities.gather(1, &targets.unsqueeze(1), false).log();
            let entropies = probabilities.special_entr().sum_dim_intlist(1, true, None);
            Tensor::cat(&[logprobs, entropies], 1)
        });

        let softmax = Softmax { soft_cap, entropy: true, gradient: true, weights: Some(&weights) };
        let actual = PLAIN.logprobs(&mut logits, &targets, softmax);

        assert_near(&Tensor::stack(&[actual.logprobs, actual.entropy.unwrap()], 1), &expected);
        assert_near(&logits, &gradients[0]);
    }
}

/// The additive mask, `[T, prefix + T]`, under which each packed sequence sees the prefix and its
/// own past.
fn packed_mask(lengths: [i64; 3], prefix_length: i64) -> Tensor {
    let ones = |rows, columns| Tensor::ones([rows, columns], (Kind::Double, Device::Cpu));
    let sees_prefix = ones(lengths.iter().sum(), prefix_length);
    let sees_own_past = Tensor::block_diag(&lengths.map(|length| ones(length, length).tril(0)));
    Tensor::cat(&[sees_prefix, sees_own_past], 1).log()
}

/// Attention of `[T, 6, 8]` queries over `[K, 2, 8]` keys and values, as one masked softmax.
fn textbook_attention([queries, keys, values]: &[Tensor; 3], mask: &Tensor) -> Tensor {
    let for_each_query_head = |x: &Tensor| x.repeat_interleave_self_int(3, 1, None).transpose(0, 1);
    let keys = for_each_query_head(keys); // [H, K, D]
    let values = for_each_query_head(values); // [H, K, D]
    let scores = queries.transpose(0, 1).bmm(&keys.transpose(1, 2)) / 8f64.sqrt();
    (scores + mask).softmax(2, None).bmm(&values).transpose(0, 1)
}

#[test]
fn each_backend_attends_as_one_masked_softmax_does_with_and_without_a_prefix() {
    // The first sequence is long enough to be padded for cuDNN. No length is a multiple of a block.
    let lengths = [1030, 1, 131];
    let tokens: i64 = lengths.iter().sum();

    for prefix_length in [0, 45] {
        let queries = random(&[tokens, 6, 8], 0);
        let grad_out = random(&[tokens, 6, 8], 1);
        let all = KeysValues {
            keys: random(&[prefix_length + tokens, 2, 8], 2),
            values: random(&[prefix_length + tokens, 2, 8], 3),
        };
        let mask = packed_mask(lengths, prefix_length);
        let (expected, gradients) =
            autograd([&queries, &all.keys, &all.values], &grad_out, |inputs| {
                textbook_attention(inputs, &mask)
            });

        let prefix = (prefix_length > 0).then(|| all.map(|x| x.narrow(0, 0, prefix_length)));
        let own = &all.map(|x| x.narrow(0, prefix_length, tokens));
        let sequences =
            Sequences { queries: &queries, own, lengths: &lengths, prefix: prefix.as_ref() };

        for backend in [AttentionBackend::Unfused, AttentionBackend::Flash, AttentionBackend::Cudnn]
        {
            let ops = Plain(backend);
            let mut grad_prefix = all.map(|x| x.narrow(0, 0, prefix_length).zeros_like());
            let forward = ops.attention(sequences);
            let (grad_queries, grad_own) =
                ops.attention_backward(sequences, &forward, &grad_out, Some(&mut grad_prefix));

            assert_near(&forward.output, &expected);
            assert_near(&grad_queries, &gradients[0]);
            assert_near(&Tensor::cat(&[grad_prefix.keys, grad_own.keys], 0), &gradients[1]);
            assert_near(&Tensor::cat(&[grad_prefix.values, grad_own.values], 0), &gradients[2]);
        }
    }
}

/// E4M3's three fraction bits round a number by at most 1/16 of itself, and by about 2.6% on
/// average. A product of two rounded factors is off by about 3.7%.
#[test]
fn fp8_is_as_near_as_its_three_bits_allow_however_the_rows_differ_in_size() {
    let row_scales = |rows: i64| (random(&[rows, 1], 0) * 3.0).exp();
    let weights = random(&[96, 160], 1) * row_scales(96);
    let mut matrix = Fp8::empty([96, 160], Device::Cpu).unwrap();
    matrix.fill(0, &weights.narrow(0, 0, 32));
    matrix.fill(32, &weights.narrow(0, 32, 64));
    assert!(matrix.expand().allclose(&weights, 1.0 / 16.0, 1e-3, false));

    // The scales are divided out again, so that small rows count as much as large rows.
    let token_scales = row_scales(50); // [50, 1]
    let output_scales = row_scales(96).tr(); // [1, 96]

    let x = random(&[50, 160], 2);
    let out = PLAIN.fp8_linear(&(&x * &token_scales), &matrix) / &token_scales / &output_scales;
    let forward_error = relative_error(&out, &(x.mm(&weights.tr()) / &output_scales));
    assert!((0.02..0.045).contains(&forward_error), "{forward_error}");

    let grad_out = random(&[50, 96], 3) / &output_scales;
    let grad_x = PLAIN.fp8_linear_backward(&(&grad_out * &token_scales), &matrix) / &token_scales;
    let backward_error = relative_error(&grad_x, &grad_out.mm(&weights));
    assert!((0.02..0.045).contains(&backward_error), "{backward_error}");
}
