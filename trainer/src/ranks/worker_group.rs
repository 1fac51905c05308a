use anyhow::{Result, bail};
use arc_model::{Adapter, Flops};

use crate::ranks::commands::{Command, Followers, Response};
use crate::{LossConfig, Passes, Sample, TargetScores, Trainer, Update, balance_by_flops};

/// The leader's model together with those of the other ranks.
#[derive(Clone, Copy)]
pub struct WorkerGroup<'a> {
    pub passes: Passes<'a>,
    /// They must have loaded their models.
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
        let followers = self.followers;
        let mut scores = Vec::new();
        let update = trainer.forward_backward(samples, config, |adapter, &loss, gradient| {
            followers.exchange(|| {
                followers.broadcast_adapter(Some(adapter))?;
                let shares = self.shares(samples, Some(adapter));
                let own = self
                    .scatter(samples, &shares, |samples| Command::Accumulate { samples, loss })?;
                let check = &|| followers.check_after_sigterm();
                let mut all =
                    self.passes.forward_backward(adapter, &own, &loss, gradient, check)?;
                for rank in 1..followers.ranks() {
                    let Response::Measured(theirs) = followers.receive_from(rank)? else {
                        bail!(OUT_OF_TURN)
                    };
                    all.totals += theirs.totals;
                    all.targets.extend(theirs.targets);
                }
                followers.send_to_all(&Command::Reduce)?;
                followers.collective().map_or(Ok(()), |collective| collective.sum(gradient))?;
                scores = gather(&shares, all.targets, samples.len());
                Ok(all.totals)
            })
        })?;
        Ok((update, scores))
    }

    pub fn logprobs(&self, adapter: Option<&Adapter>, samples: &[Sample]) -> Result<Vec<Vec<f32>>> {
        let followers = self.followers;
        followers.exchange(|| {
            followers.broadcast_adapter(adapter)?;
            let shares = self.shares(samples, adapter);
            let own = self.scatter(samples, &shares, Command::Score)?;
            let mut lists =
                self.passes.logprobs(adapter, &own, &|| followers.check_after_sigterm())?;
            for rank in 1..followers.ranks() {
                let Response::Logprobs(theirs) = followers.receive_from(rank)? else {
                    bail!(OUT_OF_TURN)
                };
                lists.extend(theirs);
            }
            Ok(gather(&shares, lists, samples.len()))
        })
    }

    fn shares(&self, samples: &[Sample], adapter: Option<&Adapter>) -> Vec<Vec<usize>> {
        let flops = Flops::new(self.passes.decoder.config(), adapter.map(Adapter::settings));
        balance_by_flops(samples, self.followers.ranks(), flops)
    }

    /// Sends each follower its share, which may be empty, and returns the leader's.
    fn scatter(
        &self,
        samples: &[Sample],
        shares: &[Vec<usize>],
        command: impl Fn(Vec<Sample>) -> Command,
    ) -> Result<Vec<Sample>> {
        let share = |rank: usize| shares[rank].iter().map(|&i| samples[i].clone()).collect();
        (1..shares.len())
            .try_for_each(|rank| self.followers.send_to(rank, &command(share(rank))))?;
        Ok(share(0))
    }
}

/// From the ranks' results, one after another, to those of `count` samples in their own order.
fn gather<T: Clone + Default>(shares: &[Vec<usize>], results: Vec<T>, count: usize) -> Vec<T> {
    let mut all = vec![T::default(); count];
    for (index, result) in shares.concat().into_iter().zip(results) {
        all[index] = result;
    }
    all
}

const OUT_OF_TURN: &str = "a rank answered out of turn; do all run the same version?";
