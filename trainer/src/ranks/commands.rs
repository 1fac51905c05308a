//! The commands that the leader (rank 0) sends to the followers, their responses, and how both are
//! encoded.

use anyhow::Result;
use arc_data::files::{failure, hint_of};
use arc_model::{Completion, EngineSettings, LoraSettings, Request};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ranks::collective::{Collective, RankFailure};
use crate::{Measured, Sample, StepLoss};

/// The rank of the leader.
pub(crate) const LEADER: usize = 0;

#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    /// Load the model, or this rank's shard of it, and any teacher's model, and respond with `Ready`.
    Load {
        sharded: bool,
    },
    /// Use an adapter with these settings, whose values are broadcast next. With `None`, use the
    /// base model.
    SetAdapter(Option<LoraSettings>),
    /// Run the forward and backward passes, respond with `Measured`, and keep the gradient.
    Accumulate {
        samples: Vec<Sample>,
        loss: StepLoss,
    },
    /// Take part in summing the ranks' gradients.
    Reduce,
    /// Respond with the samples' `Logprobs`.
    Score(Vec<Sample>),
    /// Respond with the samples' `Logprobs` under the teacher's model.
    ScoreWithTeacher(Vec<Sample>),
    /// Create the sampling engine that `Publish`, `Sleep` and `Serve` act on.
    StartEngine(EngineSettings),
    /// Give the engine the adapter of the last `SetAdapter`.
    Publish,
    /// Put the engine to sleep.
    Sleep,
    /// Take `Complete` and `Close` commands until `StopServing`, and then respond with `Served`.
    Serve {
        slots: usize,
    },
    /// Sample a turn, and respond with `Completed` when the turn is finished.
    Complete(Request),
    /// Close a slot of the sampler.
    Close {
        slot: usize,
    },
    StopServing,
    Shutdown,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Response {
    Ready,
    Measured(Measured),
    Logprobs(Vec<Vec<f32>>),
    Completed(Completion),
    Served { warnings: Vec<String> },
}

/// What a follower sends to the leader.
#[derive(Serialize, Deserialize)]
pub(crate) struct FollowerMessage {
    pub(crate) response: Response,
    /// The number of the signal that the follower's process has received, or 0 for no signal.
    pub(crate) signal: usize,
}

impl dyn Collective + '_ {
    pub(crate) fn send_to(&self, rank: usize, message: &impl Serialize) -> Result<()> {
        let bytes = postcard::to_stdvec(message)?;
        self.send(rank, &bytes).map_err(|cause| explain_lost_rank(rank, cause))
    }

    pub(crate) fn receive_from<T: DeserializeOwned>(&self, rank: usize) -> Result<T> {
        let bytes = self.receive(rank).map_err(|cause| explain_lost_rank(rank, cause))?;
        Ok(postcard::from_bytes(&bytes)?)
    }
}

/// Adds the rank and a hint to a transport error, unless the error already explains itself.
fn explain_lost_rank(rank: usize, cause: anyhow::Error) -> anyhow::Error {
    if cause.is::<RankFailure>() || hint_of(&cause).is_some() {
        return cause;
    }
    let hint = "its own log has the cause, unless it was killed, as for want of memory; run the \
        command again to resume";
    failure(format!("rank {rank} has died or cannot be reached: {cause}"), hint)
}
