//! Divides a step's samples into passes that fit in memory. No division changes the gradient.

use crate::sample::Sample;

/// A shorter prefix does not repay a forward and backward pass of its own.
const SHORTEST_SHARED_PREFIX: usize = 32;

/// Samples that begin with the same `prefix` tokens, in packs.
pub(crate) struct Group<'a> {
    pub(crate) prefix: &'a [u32],
    pub(crate) packs: Vec<Vec<&'a Sample>>,
}

/// Neighbours with the same prompt, such as an RL group, share it. Samples that train no token
/// are left out. A sample longer than `pack_tokens` gets a pack to itself.
pub(crate) fn divide(samples: &[Sample], pack_tokens: usize) -> Vec<Group<'_>> {
    let trained: Vec<&Sample> = samples.iter().filter(|s| s.targets().next().is_some()).collect();
    let (mut groups, mut single) = (Vec::new(), Vec::new());
    for run in trained.chunk_by(|a, b| prompt(a) == prompt(b)) {
        let prefix = prompt(run[0]);
        if run.len() > 1 && prefix.len() >= SHORTEST_SHARED_PREFIX {
            groups.push(Group { prefix, packs: pack(run, prefix.len(), pack_tokens) });
        } else {
            single.extend(run);
        }
    }
    groups.push(Group { prefix: &[], packs: pack(&single, 0, pack_tokens) });
    groups
}

/// The tokens before the one that predicts the first target.
fn prompt(sample: &Sample) -> &[u32] {
    &sample.ids[..sample.targets().next().map_or(0, |first| first - 1)]
}

fn pack<'a>(samples: &[&'a Sample], start: usize, limit: usize) -> Vec<Vec<&'a Sample>> {
    let mut packs: Vec<(usize, Vec<&Sample>)> = Vec::new();
    for &sample in samples {
        let length = sample.row(start).ids.len();
        match packs.iter_mut().find(|(used, _)| used + length <= limit) {
            Some((used, pack)) => {
                *used += length;
                pack.push(sample);
            }
            None => packs.push((length, vec![sample])),
        }
    }
    packs.into_iter().map(|(_, pack)| pack).collect()
}
