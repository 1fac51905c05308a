//! How samples are divided among ranks.

use arc_model::{Flops, ModelConfig};
use arc_trainer::{Sample, balance_by_flops};

/// A sample that repeats the token `id`. Samples with the same `id` and prompt length share a
/// prompt.
fn sample(prompt_tokens: usize, id: u32, answer_tokens: usize) -> Sample {
    let weights = [vec![0.0; prompt_tokens], vec![1.0; answer_tokens]].concat();
    Sample { ids: vec![id; prompt_tokens + answer_tokens], weights, reinforcement: None }
}

/// The FLOP counts of Qwen3-14B.
fn flops_of_qwen3() -> Flops {
    let folder = arc_testkit::shared("qwen3");
    let config = ModelConfig::load(&folder).expect("Qwen3's published config is valid");
    Flops::new(&config, None)
}

/// In Qwen3-14B, the FLOPs of a short sample are nearly in proportion to its tokens.
#[test]
#[ignore = "needs ../shared"]
fn ranks_get_equal_tokens_and_not_equal_counts() {
    let flops = flops_of_qwen3();
    let samples = [99, 99, 399, 99, 99].map(|answer_tokens| sample(1, 0, answer_tokens));
    assert_eq!(balance_by_flops(&samples, 2, flops), [vec![2], vec![0, 1, 3, 4]]);
    assert_eq!(balance_by_flops(&samples[..1], 3, flops), [vec![0], vec![], vec![]]);
}

/// In Qwen3-14B, a token costs 105 GFLOP in a sample of 40,000 tokens, and 65 in a sample of 8,000.
#[test]
#[ignore = "needs ../shared"]
fn attention_makes_one_long_sample_worth_more_than_as_many_tokens_of_short_ones() {
    let flops = flops_of_qwen3();
    let mut samples = vec![sample(1, 0, 40_000)];
    samples.extend(vec![sample(1, 0, 8000); 8]);
    assert_eq!(balance_by_flops(&samples, 2, flops), [vec![0], (1..9).collect()]);
}

#[test]
#[ignore = "needs ../shared"]
fn a_long_prompt_is_not_computed_twice_while_there_are_other_groups() {
    let flops = flops_of_qwen3();
    let samples = [0, 0, 0, 1, 1, 1].map(|group| sample(1000, group, 50));
    assert_eq!(balance_by_flops(&samples, 2, flops), [[0, 1, 2], [3, 4, 5]]);
    assert_eq!(balance_by_flops(&samples[..3], 3, flops), [[0], [1], [2]]);
}
