//! How samples are divided between ranks.

use arc_model::{Flops, ModelConfig};
use arc_trainer::{Sample, balance_by_flops};

fn sample(prompt: usize, salt: u32, answer: usize) -> Sample {
    let weights = [vec![0.0; prompt], vec![1.0; answer]].concat();
    Sample { ids: vec![salt; prompt + answer], weights, reinforcement: None }
}

/// In Qwen3-14B, the FLOPs of a short sample are nearly in proportion to its tokens.
fn flops_of_qwen3() -> Option<Flops> {
    let folder = arc_testkit::shared("qwen3")?;
    Some(Flops::new(&ModelConfig::load(&folder).expect("it is real"), None))
}

#[test]
fn ranks_get_equal_tokens_and_not_equal_counts() {
    let Some(flops) = flops_of_qwen3() else { return };
    let samples = [99, 99, 399, 99, 99].map(|answer| sample(1, 0, answer));
    assert_eq!(balance_by_flops(&samples, 2, flops), [vec![2], vec![0, 1, 3, 4]]);
    assert_eq!(balance_by_flops(&samples[..1], 3, flops), [vec![0], vec![], vec![]]);
}

/// In Qwen3-14B, a token costs 105 GFLOP among 40,000 others, and 65 among 8,000.
#[test]
fn attention_makes_one_long_sample_worth_more_than_as_many_tokens_of_short_ones() {
    let Some(flops) = flops_of_qwen3() else { return };
    let samples = [&[40_000][..], &[8000; 8]].concat();
    let samples: Vec<_> = samples.into_iter().map(|answer| sample(1, 0, answer)).collect();
    assert_eq!(balance_by_flops(&samples, 2, flops), [vec![0], (1..9).collect()]);
}

#[test]
fn a_long_prompt_is_not_computed_twice_while_there_are_other_groups() {
    let Some(flops) = flops_of_qwen3() else { return };
    let samples = [0, 0, 0, 1, 1, 1].map(|group| sample(1000, group, 50));
    assert_eq!(balance_by_flops(&samples, 2, flops), [[0, 1, 2], [3, 4, 5]]);
    assert_eq!(balance_by_flops(&samples[..3], 3, flops), [[0], [1], [2]]);
}
