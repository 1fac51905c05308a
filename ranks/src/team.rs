use anyhow::{Result, bail};
use arc_model::{Adapter, Flops};
use arc_trainer::{Objective, Passes, Sample, Trainer, Update, balance_by_flops};

use crate::orders::{Followers, Order, Report};

/// The leader's model together with those of the other ranks.
#[derive(Clone, Copy)]
pub struct Team<'a> {
    /// The leader's.
    pub passes: Passes<'a>,
    /// They must have loaded theirs.
    pub followers: &'a Followers,
}

impl Team<'_> {
    /// [`Trainer::measure`], with the samples dealt out by their cost.
    pub fn measure(
        &self,
        trainer: &mut Trainer,
        samples: &[Sample],
        objective: Objective,
    ) -> Result<Update> {
        let followers = self.followers;
        trainer.measure(samples, &objective, |adapter, divisor, gradient| {
            followers.exchange(|| {
                followers.hand_out(Some(adapter))?;
                let shares = self.shares(samples, Some(adapter));
                let own = self.deal(samples, &shares, |samples| Order::Accumulate {
                    samples,
                    objective,
                    divisor,
                })?;
                let mut totals =
                    self.passes.accumulate(adapter, &own, &objective, divisor, gradient);
                for rank in 1..followers.ranks() {
                    let Report::Totals(theirs) = followers.hear(rank)? else { bail!(OUT_OF_TURN) };
                    totals += theirs;
                }
                followers.tell_all(&Order::Reduce)?;
                followers.collective().map_or(Ok(()), |collective| collective.sum(gradient))?;
                Ok(totals)
            })
        })
    }

    /// The log-probabilities of each sample's targets.
    pub fn logprobs(&self, adapter: Option<&Adapter>, samples: &[Sample]) -> Result<Vec<Vec<f32>>> {
        let followers = self.followers;
        followers.exchange(|| {
            followers.hand_out(adapter)?;
            let shares = self.shares(samples, adapter);
            let own = self.deal(samples, &shares, Order::Score)?;
            let mut lists = self.passes.logprobs(adapter, &own)?;
            for rank in 1..followers.ranks() {
                let Report::Logprobs(theirs) = followers.hear(rank)? else { bail!(OUT_OF_TURN) };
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
    fn deal(
        &self,
        samples: &[Sample],
        shares: &[Vec<usize>],
        order: impl Fn(Vec<Sample>) -> Order,
    ) -> Result<Vec<Sample>> {
        let share = |rank: usize| shares[rank].iter().map(|&i| samples[i].clone()).collect();
        (1..shares.len()).try_for_each(|rank| self.followers.tell(rank, &order(share(rank))))?;
        Ok(share(0))
    }
}

const OUT_OF_TURN: &str = "a rank answered out of turn; do all run the same version?";
