//! The plain twins, which every fused operation is held to, against textbook formulas and autograd.
#![allow(clippy::unwrap_used)]

use arc_ops::{Angles, AttentionBackend, Fp8, KeysValues, Norm, Ops, Plain, Sequences, Softmax};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::{Device, Kind, Tensor};

const PLAIN: Plain = Plain(AttentionBackend::Unfused);
const EPS: f64 = 0.1;

fn random(shape: &[i64], seed: u64) -> Tensor {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let numbers = (0..shape.iter().product()).map(|_: i64| random.random_range(-2f32..2.0));
    Tensor::from_slice(&numbers.collect::<Vec<_>>()).view(shape)
}

/// A formula's result in fp64, then the gradient by each input of its product with `grad_out`.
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

fn error(ours: &Tensor, expected: &Tensor) -> f64 {
    assert_eq!(ours.size(), expected.size());
    ((ours - expected).norm() / expected.norm()).double_value(&[])
}

#[track_caller]
fn assert_near(ours: &Tensor, expected: &Tensor) {
    assert!(error(ours, expected) < 1e-5, "{}", error(ours, expected));
}

fn normed(x: &Tensor, weight: &Tensor) -> Tensor {
    x / (x.square().mean_dim(-1, true, None) + EPS).sqrt() * weight
}

#[test]
fn rms_norm_with_its_residual() {
    let [x, residual, grad_out, grad_sum] = [0, 1, 2, 3].map(|seed| random(&[7, 45], seed));
    let norm = Norm { weight: &random(&[45], 4), eps: EPS };
    let (expected, gradients) =
        autograd([&x], &grad_out, |[x]| normed(&(x + &residual), norm.weight));
    let (sum, out) = PLAIN.add_rms_norm(x.copy(), &residual, norm);
    assert_near(&out, &expected);
    let grad = PLAIN.rms_norm_backward(&sum, norm, &grad_out, Some(&grad_sum));
    assert_near(&grad, &(&gradients[0] + grad_sum));
}

#[test]
fn the_rotary_embedding_is_a_product_of_complex_numbers() {
    let [mut x, grad_out] = [0, 1].map(|seed| random(&[7, 3, 10], seed));
    let (turns, weight) = (random(&[7, 5], 2), random(&[10], 3));
    let (expected, gradients) = autograd([&x], &grad_out, |[x]| {
        let halves = normed(x, &weight).chunk(2, 2);
        let turns = turns.to_kind(Kind::Double).unsqueeze(1);
        let turned =
            Tensor::complex(&halves[0], &halves[1]) * Tensor::polar(&turns.ones_like(), &turns);
        Tensor::cat(&[turned.real(), turned.imag()], 2)
    });
    let angles = Angles::new(turns.cos(), turns.sin(), Kind::Float);
    let norm = Some(Norm { weight: &weight, eps: EPS });
    assert_near(&PLAIN.rope(&x, norm, &angles), &expected);
    PLAIN.rope_backward(&mut x, norm, &angles, &grad_out);
    assert_near(&x, &gradients[0]);
}

#[test]
fn swiglu() {
    let (gate_up, grad_out) = (random(&[7, 22], 0), random(&[7, 11], 1));
    let (expected, gradients) = autograd([&gate_up], &grad_out, |[both]| {
        let halves = both.chunk(2, 1);
        &halves[0] * halves[0].sigmoid() * &halves[1]
    });
    assert_near(&PLAIN.swiglu(&gate_up), &expected);
    let (grad, again) = PLAIN.swiglu_backward(gate_up, grad_out);
    assert_near(&grad, &gradients[0]);
    assert_near(&again, &expected);
}

#[test]
fn logprobs_and_entropies_with_and_without_a_soft_cap() {
    let (targets, weights) = (Tensor::from_slice(&[0i64, 17, 100]), random(&[3, 2], 1));
    for soft_cap in [None, Some(5.0)] {
        let mut logits = random(&[3, 101], 0) * 4.0;
        let (expected, gradients) = autograd([&logits], &weights, |[logits]| {
            let capped = soft_cap.map_or(logits.shallow_clone(), |cap| (logits / cap).tanh() * cap);
            let all = capped.softmax(1, None);
            let chosen = all.gather(1, &targets.unsqueeze(1), false).log();
            Tensor::cat(&[chosen, all.special_entr().sum_dim_intlist(1, true, None)], 1)
        });
        let softmax = Softmax { soft_cap, entropy: true, gradient: true, weights: Some(&weights) };
        let ours = PLAIN.logprobs(&mut logits, &targets, softmax);
        assert_near(&Tensor::stack(&[ours.logprobs, ours.entropy.unwrap()], 1), &expected);
        assert_near(&logits, &gradients[0]);
    }
}

/// One length is padded for cuDNN, and none is a multiple of a block.
#[test]
fn each_backend_attends_as_one_masked_softmax_does_with_and_without_a_prefix() {
    let (lengths, tokens) = ([1030, 1, 131], 1162);
    for shared in [0, 45] {
        let [queries, grad_out] = [0, 1].map(|seed| random(&[tokens, 6, 8], seed));
        let all = KeysValues {
            keys: random(&[shared + tokens, 2, 8], 2),
            values: random(&[shared + tokens, 2, 8], 3),
        };
        let ones = |rows, columns| Tensor::ones([rows, columns], (Kind::Double, Device::Cpu));
        let own = Tensor::block_diag(&lengths.map(|length| ones(length, length).tril(0)));
        let mask = Tensor::cat(&[ones(tokens, shared), own], 1).log();
        let (expected, gradients) =
            autograd([&queries, &all.keys, &all.values], &grad_out, |[queries, keys, values]| {
                let [keys, values] = [keys, values]
                    .map(|x| x.repeat_interleave_self_int(3, 1, None).transpose(0, 1));
                let scores = queries.transpose(0, 1).bmm(&keys.transpose(1, 2)) / 8f64.sqrt();
                (scores + &mask).softmax(2, None).bmm(&values).transpose(0, 1)
            });

        let prefix = (shared > 0).then(|| all.map(|x| x.narrow(0, 0, shared)));
        let own = &all.map(|x| x.narrow(0, shared, tokens));
        let sequences =
            Sequences { queries: &queries, own, lengths: &lengths, prefix: prefix.as_ref() };
        for backend in [AttentionBackend::Unfused, AttentionBackend::Flash, AttentionBackend::Cudnn]
        {
            let mut grad_prefix = all.map(|x| x.narrow(0, 0, shared).zeros_like());
            let forward = Plain(backend).attention(sequences);
            let (grad_queries, grad_own) = Plain(backend).attention_backward(
                sequences,
                &forward,
                &grad_out,
                Some(&mut grad_prefix),
            );
            assert_near(&forward.output, &expected);
            assert_near(&grad_queries, &gradients[0]);
            assert_near(&Tensor::cat(&[grad_prefix.keys, grad_own.keys], 0), &gradients[1]);
            assert_near(&Tensor::cat(&[grad_prefix.values, grad_own.values], 0), &gradients[2]);
        }
    }
}

/// Three bits of fraction round a number by at most 1/16 of itself, and by about 2.6% on average.
/// Two such factors make 3.7%.
#[test]
fn fp8_is_as_near_as_its_three_bits_allow_however_the_rows_differ_in_size() {
    let sizes = |rows: i64| (random(&[rows, 1], 0) * 3.0).exp();
    let weights = random(&[96, 160], 1) * sizes(96);
    let mut matrix = Fp8::empty([96, 160], Device::Cpu).unwrap();
    matrix.fill(0, &weights.narrow(0, 0, 32));
    matrix.fill(32, &weights.narrow(0, 32, 64));
    assert!(matrix.expand().allclose(&weights, 1.0 / 16.0, 1e-3, false));

    let (x, grad_out) = (random(&[50, 160], 2), random(&[50, 96], 3) / sizes(96).tr());
    let forward = PLAIN.fp8_linear(&(&x * sizes(50)), &matrix) / sizes(50) / sizes(96).tr();
    let backward = PLAIN.fp8_linear_backward(&(&grad_out * sizes(50)), &matrix) / sizes(50);
    let expected = [x.mm(&weights.tr()) / sizes(96).tr(), grad_out.mm(&weights)];
    for (ours, expected) in [forward, backward].iter().zip(&expected) {
        assert!((0.02..0.045).contains(&error(ours, expected)), "{}", error(ours, expected));
    }
}
