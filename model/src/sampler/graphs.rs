//! CUDA graphs of the model's layers, one for each of a few batch sizes. The first step of a size
//! captures its graph. The second replays the graph on new inputs, and compares the result with an
//! eager forward pass. Later steps only replay.

use std::collections::HashMap;

use anyhow::{Result, anyhow};
use arc_ops::{agrees, failure_of};
use tch::Tensor;

use crate::native::rope::Rotation;
use crate::runtime::{Capture, Replay};

/// The tensors that enter the layers in one step.
pub(super) struct StepInputs {
    /// `[T, hidden]`
    pub(super) embeddings: Tensor,
    pub(super) rotation: Rotation,
}

pub(super) struct StepOutput {
    /// The next step may overwrite this tensor.
    pub(super) states: Tensor,
    pub(super) was_replayed: bool,
}

pub(super) struct Graphs {
    capture: Capture,
    /// By the number of tokens in the step.
    graphs: HashMap<i64, Graph>,
}

struct Graph {
    replay: Replay,
    /// The buffers that a replay reads.
    inputs: StepInputs,
    /// The buffer that a replay writes.
    output: Tensor,
    is_verified: bool,
}

/// The batch size that a step of `tokens` tokens is padded to. The sizes are the powers of two, and
/// from 16 on also the numbers halfway between them.
pub(super) fn padded_batch_size(tokens: usize) -> usize {
    let power = tokens.next_power_of_two();
    if power <= 16 { power } else { tokens.next_multiple_of(power / 4) }
}

impl Graphs {
    pub(super) fn new(capture: Capture) -> Self {
        Self { capture, graphs: HashMap::new() }
    }

    /// Gives the result of `forward` on `inputs`, from a graph if there is one for that size.
    ///
    /// After an error, a graph may have written anywhere in the KV cache. The error's text
    /// completes the sentence "the sampler goes on without CUDA graphs, as ...".
    pub(super) fn run(
        &mut self,
        inputs: StepInputs,
        mut forward: impl FnMut(&StepInputs) -> Tensor,
    ) -> Result<StepOutput> {
        let tokens = inputs.embeddings.size()[0];
        let Some(graph) = self.graphs.get_mut(&tokens) else {
            // The eager pass also compiles the kernels, which must not happen during a capture.
            let eager = forward(&inputs);
            let graph = Graph::capture(self.capture, inputs, eager.empty_like(), forward)?;
            self.graphs.insert(tokens, graph);
            return Ok(StepOutput { states: eager, was_replayed: false });
        };

        graph.inputs.copy_from(&inputs);
        (graph.replay)().map_err(|cause| anyhow!("a replay fails: {cause}"))?;

        if !graph.is_verified {
            agrees(&graph.output, &forward(&inputs))
                .map_err(|error| anyhow!("a replay differs from the eager step by {error:.1e}"))?;
            graph.is_verified = true;
        }
        Ok(StepOutput { states: graph.output.shallow_clone(), was_replayed: true })
    }
}

impl Graph {
    fn capture(
        capture: Capture,
        inputs: StepInputs,
        mut output: Tensor,
        mut forward: impl FnMut(&StepInputs) -> Tensor,
    ) -> Result<Self> {
        let mut forward_result = Ok(());
        let replay = capture(&mut || {
            forward_result = failure_of(|| output.copy_(&forward(&inputs)));
        });

        let replay = replay.map_err(|cause| anyhow!("their capture fails: {cause}"))?;
        forward_result.map_err(|fault| anyhow!("their capture {fault}"))?;
        Ok(Self { replay, inputs, output, is_verified: false })
    }
}

impl StepInputs {
    fn copy_from(&mut self, source: &Self) {
        self.embeddings.copy_(&source.embeddings);
        self.rotation.cos.copy_(&source.rotation.cos);
        self.rotation.sin.copy_(&source.rotation.sin);
    }
}
