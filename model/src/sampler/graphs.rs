//! CUDA graphs of the layers, one for each of a few batch sizes. A size's first step captures its
//! graph, and its second compares a replay on new inputs with the eager result.

use std::collections::HashMap;

use anyhow::{Result, anyhow};
use arc_ops::{agrees, failure_of};
use tch::Tensor;

use crate::runtime::{Capture, Replay};

/// The embedded tokens, and their cosines and sines.
pub(super) type Inputs = [Tensor; 3];

pub(super) struct Graphs {
    capture: Capture,
    /// By the number of tokens.
    graphs: HashMap<i64, Graph>,
}

struct Graph {
    replay: Replay,
    inputs: Inputs,
    output: Tensor,
    is_verified: bool,
}

/// The size of the batch that so many tokens are padded to: powers of two, and from 16 on the
/// numbers halfway between them.
pub(super) fn padded(tokens: usize) -> usize {
    let power = tokens.next_power_of_two();
    if power <= 16 { power } else { tokens.next_multiple_of(power / 4) }
}

impl Graphs {
    pub(super) fn new(capture: Capture) -> Self {
        Self { capture, graphs: HashMap::new() }
    }

    /// The result of `forward`, valid until the next call, and whether it came from a replay.
    /// After an error, a graph may have written anywhere in the cache.
    pub(super) fn run(
        &mut self,
        inputs: Inputs,
        mut forward: impl FnMut(&Inputs) -> Tensor,
    ) -> Result<(Tensor, bool)> {
        let tokens = inputs[0].size()[0];
        let Some(graph) = self.graphs.get_mut(&tokens) else {
            // This also compiles the kernels, which a capture must not do.
            let eager = forward(&inputs);
            let (mut output, mut captured) = (eager.empty_like(), Ok(()));
            let replay = (self.capture)(&mut || {
                captured = failure_of(|| output.copy_(&forward(&inputs)));
            });
            let replay = replay.map_err(|cause| anyhow!("their capture fails: {cause}"))?;
            captured.map_err(|fault| anyhow!("their capture {fault}"))?;
            self.graphs.insert(tokens, Graph { replay, inputs, output, is_verified: false });
            return Ok((eager, false));
        };
        graph.inputs.iter_mut().zip(&inputs).for_each(|(fixed, new)| fixed.copy_(new));
        (graph.replay)().map_err(|cause| anyhow!("a replay fails: {cause}"))?;
        if !graph.is_verified {
            agrees(&graph.output, &forward(&inputs))
                .map_err(|error| anyhow!("a replay differs from the eager step by {error:.1e}"))?;
            graph.is_verified = true;
        }
        Ok((graph.output.shallow_clone(), true))
    }
}
