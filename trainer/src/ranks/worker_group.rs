//! Data-parallel passes. The leader divides the samples among the ranks, runs its own share, and
//! gathers the results.

use anyhow::{Result, bail};
use arc_model::{Adapter, Decoder, Flops};
use tch::Tensor;

use crate::ranks::commands::{Command, LEADER, Response};
use crate::ranks::followers::Followers;
use crate::{
    LossConfig, Measured, Passes, Sample, StepLoss, TargetScores, Trainer, Update, balance_by_flops,
};

const UNEXPECTED_RESPONSE: &str =
    "a rank sent an unexpected response; do all ranks run the same version?";

/// The leader's model together with the followers' models.
#[derive(Clone, Copy)]
pub struct WorkerGroup<'a> {
    /// The leader's model.
    pub passes: Passes<'a>,
    /// The followers must have loaded their models.
    pub followers: &'a Followers,
}

impl WorkerGroup<'_> {
    /// [`Trainer::forward_backward`], with the samples divided among the ranks by their FLOPs. Also
    /// returns the scores of each sample's targets.
    pub fn forward_backward(
        &self,
        trainer: &mut Trainer,
        samples: &[Sample],
        config: LossConfig,
    ) -> Result<(Update, Vec<TargetScores>)> {
        let mut scores = Vec::new();
        let update = trainer.forward_backward(samples, config, |adapter, loss, gradient| {
            let measured = self
                .followers
                .exchange(|| self.accumulate_on_all_ranks(adapter, samples, *loss, gradient))?;
            scores = measured.targets;
            Ok(measured.totals)
        })?;
        Ok((update, scores))
    }

    /// [`Passes::logprobs`], with the samples divided among the ranks by their FLOPs.
    pub fn logprobs(&self, adapter: Option<&Adapter>, samples: &[Sample]) -> Result<Vec<Vec<f32>>> {
        self.followers.exchange(|| {
            self.followers.broadcast_adapter(adapter)?;
            self.score_on_all_ranks(adapter, samples, Command::Score)
        })
    }

    /// As [`WorkerGroup::logprobs`], under the teacher's model. `teacher` is the leader's copy of it.
    pub fn teacher_logprobs(&self, teacher: &Decoder, samples: &[Sample]) -> Result<Vec<Vec<f32>>> {
        let passes = Passes { decoder: teacher, settings: self.passes.settings };
        let teachers = WorkerGroup { passes, followers: self.followers };
        self.followers
            .exchange(|| teachers.score_on_all_ranks(None, samples, Command::ScoreWithTeacher))
    }

    /// Scores the leader's share here, and each follower's share by sending it `command`.
    fn score_on_all_ranks(
        &self,
        adapter: Option<&Adapter>,
        samples: &[Sample],
        command: fn(Vec<Sample>) -> Command,
    ) -> Result<Vec<Vec<f32>>> {
        let followers = self.followers;
        let shares = self.shares(samples, adapter);
        let leader_samples = self.scatter(samples, &shares, command)?;

        let before_pass = &|| followers.check_after_sigterm();
        let mut logprobs = self.passes.logprobs(adapter, &leader_samples, before_pass)?;
        for rank in followers.follower_ranks() {
            let Response::Logprobs(follower_logprobs) = followers.receive_from(rank)? else {
                bail!(UNEXPECTED_RESPONSE)
            };
            logprobs.extend(follower_logprobs);
        }
        Ok(in_sample_order(logprobs, &shares, samples.len()))
    }

    /// Runs each rank's share forward and backward, and sums all gradients into the leader's
    /// `gradient`.
    fn accumulate_on_all_ranks(
        &self,
        adapter: &Adapter,
        samples: &[Sample],
        loss: StepLoss,
        gradient: &Tensor,
    ) -> Result<Measured> {
        let followers = self.followers;
        followers.broadcast_adapter(Some(adapter))?;
        let shares = self.shares(samples, Some(adapter));
        let leader_samples =
            self.scatter(samples, &shares, |samples| Command::Accumulate { samples, loss })?;

        let before_pass = &|| followers.check_after_sigterm();
        let Measured { mut totals, mut targets } =
            self.passes.forward_backward(adapter, &leader_samples, &loss, gradient, before_pass)?;
        for rank in followers.follower_ranks() {
            let Response::Measured(measured) = followers.receive_from(rank)? else {
                bail!(UNEXPECTED_RESPONSE)
            };
            totals += measured.totals;
            targets.extend(measured.targets);
        }

        // The reduction can time out, so it starts only after every rank has finished its passes.
        followers.send_to_all(&Command::Reduce)?;
        if let Some(collective) = followers.collective() {
            collective.reduce_tensor(gradient)?;
        }
        Ok(Measured { totals, targets: in_sample_order(targets, &shares, samples.len()) })
    }

    /// The indices of the samples that each rank runs.
    fn shares(&self, samples: &[Sample], adapter: Option<&Adapter>) -> Vec<Vec<usize>> {
        let flops = Flops::new(self.passes.decoder.config(), adapter.map(Adapter::settings));
        balance_by_flops(samples, self.followers.ranks(), flops)
    }

    /// Sends each follower a command with its share, which may be empty. Returns the leader's
    /// share.
    fn scatter(
        &self,
        samples: &[Sample],
        shares: &[Vec<usize>],
        command: impl Fn(Vec<Sample>) -> Command,
    ) -> Result<Vec<Sample>> {
        let samples_of =
            |rank: usize| shares[rank].iter().map(|&index| samples[index].clone()).collect();
        for rank in self.followers.follower_ranks() {
            self.followers.send_to(rank, &command(samples_of(rank)))?;
        }
        Ok(samples_of(LEADER))
    }
}

/// Reorders results that are listed rank by rank into the order of the samples. A sample that is in
/// no share, because it has no targets, gets the default value.
fn in_sample_order<T: Clone + Default>(
    results_by_rank: Vec<T>,
    shares: &[Vec<usize>],
    sample_count: usize,
) -> Vec<T> {
    let mut ordered = vec![T::default(); sample_count];
    for (&index, result) in shares.iter().flatten().zip(results_by_rank) {
        ordered[index] = result;
    }
    ordered
}
