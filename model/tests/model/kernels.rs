//! Our CPU kernels against libtorch in fp32, on the same bf16 inputs. A test cannot skip itself,
//! so each is ignored, and `scripts/test` asks for those that this CPU can run.
#![allow(clippy::unwrap_used)]

use arc_ops::kernels::{
    Attended, AttentionGradient, Fp32Kernels, Heads, Kernels, Memory, PAGE_TOKENS, PageTile,
    Queries,
};
use tch::{Device, Kind, Tensor};

/// Numbers that bf16 holds exactly, and that depend on `salt` alone.
fn random(shape: &[i64], spread: f64, salt: f64) -> Tensor {
    let places = Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu));
    let uniform = ((places + salt).sin() * 43_758.545).remainder(1.0) * 2.0 - 1.0;
    (uniform * spread)
        .to_kind(Kind::BFloat16)
        .to_kind(Kind::Float)
        .view(shape)
        .set_requires_grad(true)
}

fn bits(tensor: &Tensor) -> Vec<u16> {
    let numbers = Vec::<f32>::try_from(tensor.detach().reshape(-1)).unwrap();
    numbers.iter().map(|number| (number.to_bits() >> 16) as u16).collect()
}

fn widened(bits: &[u16]) -> Tensor {
    let numbers = bits.iter().map(|bits| f32::from_bits(u32::from(*bits) << 16));
    Tensor::from_slice(&numbers.collect::<Vec<_>>())
}

/// The relative error of the worst row. A short row is measured against the mean length too.
fn worst(ours: &Tensor, expected: &Tensor) -> f64 {
    let lengths = |rows: &Tensor| rows.square().sum_dim_intlist(-1, false, None).sqrt();
    let errors = lengths(&(ours.reshape_as(expected) - expected));
    (errors / (lengths(expected) + lengths(expected).mean(None))).max().double_value(&[])
}

/// Rounding the result to bf16 is worth up to 0.004 by itself.
#[track_caller]
fn assert_near(ours: &[u16], expected: &Tensor) {
    let error = worst(&widened(ours), expected);
    assert!(error < 0.005, "{error}");
}

fn gradients(output: &Tensor, upstream: &Tensor, inputs: &[&Tensor]) -> Vec<Tensor> {
    Tensor::run_backward(&[output * upstream], inputs, false, false)
}

#[test]
#[ignore = "needs AVX-512 with bf16"]
fn attention_and_its_gradient_on_both_sides_of_every_tile_and_block() {
    let kernels = Kernels::detect().unwrap();
    for (heads, groups, size, tokens, earlier) in [
        (9, 3, 64, 300, 0),
        (5, 1, 128, 33, 250),
        (2, 2, 32, 1, 64),
        (6, 2, 96, 65, 63),
        (3, 3, 64, 2, 0),
    ] {
        let queries = random(&[tokens, heads, size], 3.0, 0.1);
        let [keys, values] =
            [0.2, 0.3].map(|salt| random(&[earlier + tokens, groups, size], 2.0, salt));
        let upstream = random(&queries.size(), 1.0, 0.4);
        let mask =
            Tensor::ones([tokens, earlier + tokens], (Kind::Bool, Device::Cpu)).tril(earlier);
        let attend = |kind: Kind| {
            let [q, k, v] =
                [&queries, &keys, &values].map(|x| x.to_kind(kind).transpose(0, 1).unsqueeze(0));
            let out = Tensor::scaled_dot_product_attention(
                &q,
                &k,
                &v,
                Some(&mask),
                0.0,
                false,
                None,
                true,
            );
            let out = out.squeeze_dim(0).transpose(0, 1).to_kind(Kind::Float);
            (gradients(&out, &upstream, &[&queries, &keys, &values]), out)
        };
        let ((exact, expected), (in_bf16, _)) = (attend(Kind::Float), attend(Kind::BFloat16));

        let shape = Heads { heads: heads as usize, groups: groups as usize, size: size as usize };
        let [q, k, v] = [&queries, &keys, &values].map(bits);
        // What a slot held before, and what its clone holds now, must not show.
        let mut memory = Memory::new(shape.groups, shape.size);
        let first = shape.groups * shape.size;
        memory.extend(&[&k[..first], &v].concat(), &[&v[..first], &k].concat());
        let _clone = memory.clone();
        memory.truncate(1);
        memory.extend(&k[first..], &v[first..]);
        let (mut out, mut log_sums) = (vec![0; q.len()], vec![0.0; q.len() / shape.size]);
        kernels.attend(
            shape,
            &[Queries { tokens: tokens as usize, memory: &memory }],
            &q,
            &mut out,
            &mut log_sums,
        );
        assert_near(&out, &expected);

        let mut ours = [&q, &k, &v].map(|x| vec![0; x.len()]);
        let [grad_q, grad_k, grad_v] = &mut ours;
        let attended =
            Attended { queries: &q, keys: &k, values: &v, out: &out, log_sums: &log_sums };
        kernels.attention_gradient(
            shape,
            attended,
            &bits(&upstream),
            AttentionGradient { queries: grad_q, keys: grad_k, values: grad_v },
        );
        // The gradient starts from the rounded result, so libtorch's own in bf16 is the measure.
        for ((ours, exact), theirs) in ours.iter().zip(exact).zip(in_bf16) {
            let [ours, theirs] = [widened(ours), theirs].map(|x| worst(&x, &exact.flatten(1, 2)));
            eprintln!("a gradient differs by {ours:.4}, and libtorch's by {theirs:.4}");
            assert!(ours < 1.25 * theirs + 1e-3);
        }
    }
}

#[test]
#[ignore = "needs AVX-512 with bf16"]
fn norms_gates_and_products() {
    let kernels = Kernels::detect().unwrap();
    let (x, weight, upstream) =
        (random(&[203, 448], 6.0, 0.1), random(&[448], 2.0, 0.2), random(&[203, 448], 1.0, 0.3));
    let mut out = vec![0; x.numel()];
    let normed = x.rms_norm([448], Some(&weight), 1e-5);
    kernels.norm(&bits(&x), &bits(&weight), 1e-5, &mut out);
    assert_near(&out, &normed);
    // Mostly along the result, where the norm's own share of the gradient shows.
    let along = (&upstream + normed.detach()).to_kind(Kind::BFloat16).to_kind(Kind::Float);
    kernels.norm_gradient(&bits(&x), &bits(&weight), 1e-5, &bits(&along), &mut out);
    assert_near(&out, &gradients(&normed, &along, &[&x])[0]);

    let (gated, upstream) =
        (x.narrow(1, 0, 224).silu() * x.narrow(1, 224, 224), upstream.narrow(1, 0, 224));
    kernels.gate(&bits(&x), 224, &mut out[..gated.numel()]);
    assert_near(&out[..gated.numel()], &gated);
    kernels.gate_gradient(&bits(&x), 224, &bits(&upstream), &mut out);
    assert_near(&out, &gradients(&gated, &upstream, &[&x])[0]);

    let matrix = random(&[96, 448], 1.0, 0.4);
    kernels.apply(&kernels.matrix(&bits(&matrix), 448), &bits(&x), &mut out[..203 * 96]);
    assert_near(&out[..203 * 96], &x.mm(&matrix.tr()));
}

#[test]
#[ignore = "needs AVX-512 with bf16"]
fn scores_and_draws_follow_the_softmax() {
    let kernels = Kernels::detect().unwrap();
    let (logits, targets) = (random(&[4, 992], 12.0, 0.1), [0, 17, 500, 991]);
    let expected =
        logits.log_softmax(-1, None).gather(1, &Tensor::from_slice(&targets).unsqueeze(1), false);
    let (mut grad_logits, mut logprobs) = (bits(&logits), [0.0; 4]);
    kernels.score(&mut grad_logits, &targets, &mut logprobs);
    assert!(Tensor::from_slice(&logprobs).allclose(&expected.view(-1), 0.0, 1e-4, false));
    assert_near(&grad_logits, &gradients(&expected, &expected.ones_like(), &[&logits])[0]);

    // Evenly spaced points give each token its share, to within one.
    let points: Vec<f32> = (0..5000).map(|n| (n as f32 + 0.5) / 5000.0).collect();
    let drawn = kernels.draw(&bits(&logits.get(0)).repeat(points.len()), 0.7, &points);
    let logprobs =
        Vec::<f32>::try_from((logits.get(0).detach() / 0.7).log_softmax(-1, None)).unwrap();
    assert!(drawn.iter().all(|&(id, logprob)| (logprob - logprobs[id as usize]).abs() < 1e-4));
    for (id, logprob) in logprobs.iter().enumerate() {
        let count = drawn.iter().filter(|(own, _)| *own as usize == id).count();
        assert!((count as f32 - 5000.0 * logprob.exp()).abs() < 1.1, "token {id}");
    }
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.detach().reshape(-1).try_into().unwrap()
}

#[test]
#[ignore = "needs AVX2"]
fn fp32_products_and_attention_hold_for_sizes_that_fill_no_tile() {
    let kernels = Fp32Kernels::detect().unwrap();
    for (rows, outputs) in [(1, 1), (2, 7), (3, 64), (5, 131), (50, 70)] {
        let [x, keys, values] = [(rows, 0.1), (outputs, 0.2), (outputs, 0.3)]
            .map(|(count, salt)| random(&[count, 96], 2.0, salt));
        let mut out = vec![f32::NAN; (rows * outputs) as usize];
        kernels.apply(&floats(&keys), 96, &floats(&x), &mut out);
        let scores = x.mm(&keys.tr());
        assert!(worst(&Tensor::from_slice(&out), &scores) < 1e-5);

        let expected = (scores / 96f64.sqrt()).softmax(-1, None).mm(&values);
        let pages = (outputs as usize).div_ceil(PAGE_TOKENS);
        let [keys, values] = [&keys, &values].map(|tensor| {
            let mut padded = floats(tensor);
            padded.resize(pages * PAGE_TOKENS * 96, 0.0);
            padded
        });
        let last_position = outputs as usize - 1;
        let tile = PageTile {
            pages: (0..pages as u32).collect(),
            first_key: 0,
            tokens: (0..rows as usize).map(|token| (token, last_position)).collect(),
        };
        let shape = Heads { heads: 1, groups: 1, size: 96 };
        let mut out = floats(&x);
        kernels.attend_pages(shape, [&keys, &values], &[tile], &floats(&x), &mut out);
        assert!(worst(&Tensor::from_slice(&out), &expected) < 1e-5);
    }
}
