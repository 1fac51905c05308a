//! Finds the samples that start with the same prompt, such as the rollouts of an RL group. The
//! model then runs the prompt once for all of them.

use crate::sample::Sample;

/// A shorter prefix is not worth a forward and backward pass of its own.
const MIN_SHARED_PREFIX_TOKENS: usize = 32;

/// Adjacent samples that have the same prompt.
pub(crate) struct PromptGroup<'a> {
    /// The tokens to run only once. Empty if the group has one sample, or if the prompt is short.
    pub(crate) prefix: &'a [u32],
    pub(crate) sample_indices: Vec<usize>,
}

/// Groups adjacent samples by their prompts. Samples without targets are left out.
pub(crate) fn group_by_prompt(samples: &[Sample]) -> Vec<PromptGroup<'_>> {
    let mut groups: Vec<PromptGroup> = Vec::new();
    for (index, sample) in samples.iter().enumerate() {
        let Some(first_target) = sample.targets().next() else { continue };
        // The prefix ends before the token whose output predicts the first target.
        let prefix = &sample.ids[..first_target - 1];
        match groups.last_mut() {
            Some(group) if group.prefix == prefix => group.sample_indices.push(index),
            _ => groups.push(PromptGroup { prefix, sample_indices: vec![index] }),
        }
    }

    for group in &mut groups {
        if group.sample_indices.len() == 1 || group.prefix.len() < MIN_SHARED_PREFIX_TOKENS {
            group.prefix = &[];
        }
    }
    groups
}
