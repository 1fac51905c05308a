use anyhow::{Result, bail};
use arc_model::{Adapter, Flops};
use arc_trainer::{Objective, Passes, Sample, Trainer, Update, balance_by_flops};

use crate::commands::{Command, Followers, Response};

/// The leader's model together with those of the other ranks.
#[derive(Clone, Copy)]
pub struct WorkerGroup<'a> {
    pub passes: Passes<'a>,
    /// They must have loaded their models.
    pub followers: &'a Followers,
}

impl WorkerGroup<'_> {
    /// [`Trainer::measure`], with the samples divided among the ranks by their FLOPs.
    pub fn measure(
        &self,
        trainer: &mut Trainer,
        samples: &[Sample],
        objective: Objective,
    ) -> Result<Update> {
        let followers = self.followers;
        trainer.measure(samples, &objective, |adapter, divisor, gradient| {
            followers.exchange(|| {
                followers.broadcast_adapter(Some(adapter))?;
                let shares = self.shares(samples, Some(adapter));
                let command = |samples| Command::Accumulate { samples, objective, divisor };
                let own = self.scatter(samples, &shares, command)?;
                let check = &|| followers.check_after_sigterm();
                let mut totals = self
                    .passes
                    .try_accumulate(adapter, &own, &objective, divisor, gradient, check)?;
                for rank in 1..followers.ranks() {
                    let Response::Totals(theirs) = followers.receive_from(rank)? else {
                        bail!(OUT_OF_TURN)
                    };
                    totals += theirs;
                }
                followers.send_to_all(&Command::Reduce)?;
                followers.collective().map_or(Ok(()), |collective| collective.sum(gradient))?;
                Ok(totals)
            })
        })
    }

    pub fn logprobs(&self, adapter: Option<&Adapter>, samples: &[Sample]) -> Result<Vec<Vec<f32>>> {
        let followers = self.followers;
        followers.exchange(|| {
            followers.broadcast_adapter(adapter)?;
            let shares = self.shares(samples, adapter);
            let own = self.scatter(samples, &shares, Command::Score)?;
            let mut lists =
                self.passes.logprobs_with(adapter, &own, &|| followers.check_after_sigterm())?;
            for rank in 1..followers.ranks() {
                let Response::Logprobs(theirs) = followers.receive_from(rank)? else {
                    bail!(OUT_OF_TURN)
                };
                lists.extend(theirs);
            }
            let mut all = vec![Vec::new(); samples.len()];
            for (index, list) in shares.concat().into_iter().zip(lists) {
                all[index] = list;
            }
            Ok(all)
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

const OUT_OF_TURN: &str = "a rank answered out of turn; do all run the same version?";
