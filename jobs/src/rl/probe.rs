//! Checks that a server samples from the adapter that it was given.
//!
//! The server samples a few tokens, and the trainer scores them. A small adapter moves
//! log-probabilities little more than rounding does, so no fixed bound would show that a server
//! ignores it. The test is whether the server's log-probabilities are nearer to the adapter's or to
//! the base model's.

use anyhow::Result;
use arc_data::files::failure;
use arc_masking::Tokens;
use arc_model::Adapter;
use arc_rollout::servers::{Sampled, Version};
use arc_trainer::ranks::WorkerGroup;

use super::group_sampler::GroupSampler;
use crate::datasets::to_sample;

const PROBE_TOKENS: usize = 64;
/// A server is refused only if it still looks wrong over this many probes together.
const MAX_PROBES: u64 = 6;
/// In fp32 both gaps can be so small that it means nothing which is the smaller.
const NEGLIGIBLE_GAP: f64 = 1e-3;

/// The check of one published adapter.
pub(super) struct Probe<'a> {
    pub(super) sampler: GroupSampler<'a>,
    pub(super) workers: WorkerGroup<'a>,
    /// The trainer's copy of the adapter.
    pub(super) adapter: &'a Adapter,
    /// Decides the seeds.
    pub(super) step: u64,
}

/// The distances between a server's log-probabilities and the trainer's, summed over its probes.
#[derive(Default)]
struct Gaps {
    tokens: usize,
    from_adapter: f64,
    from_base: f64,
}

impl Probe<'_> {
    /// Fails if any of `servers` does not sample from the adapter, which they hold as `version`.
    /// Servers that are down are passed over.
    pub(super) fn check(&self, version: &Version, servers: Vec<usize>) -> Result<()> {
        // One probe nearly always settles it, so the first probes of all servers run in parallel.
        let prompt = self.sampler.probe_prompt.ids();
        let first_replies = version.probe_all(&servers, prompt, self.max_tokens(), self.seed(1))?;

        for (server, first_reply) in servers.into_iter().zip(first_replies) {
            self.check_server(version, server, first_reply)?;
        }
        Ok(())
    }

    fn check_server(
        &self,
        version: &Version,
        server: usize,
        first_reply: Option<Sampled>,
    ) -> Result<()> {
        let url = version.urls().nth(server).expect("the server is one of the version's");
        let prompt = self.sampler.probe_prompt.ids();
        let mut gaps = Gaps::default();
        let mut reply = first_reply;
        let mut probes = 1;

        while let Some(sampled) = reply {
            self.add_gaps(&mut gaps, url, sampled)?;
            let Some(fault) = gaps.fault(self.sampler.settings.max_sampler_gap) else { break };
            if probes == MAX_PROBES {
                let hint = "check its model and its log, or let `rl` start the servers";
                return Err(failure(format!("{url} {fault}"), hint));
            }
            probes += 1;
            reply = version.probe(server, prompt, self.max_tokens(), self.seed(probes))?;
        }
        Ok(())
    }

    /// Scores a server's reply with and without the adapter.
    fn add_gaps(&self, gaps: &mut Gaps, url: &str, sampled: Sampled) -> Result<()> {
        let vocabulary = self.workers.passes.decoder.config().vocabulary();
        if sampled.ids.iter().any(|&id| id as usize >= vocabulary) {
            let message = format!("{url} samples tokens that the model does not have");
            return Err(failure(message, "check its model"));
        }

        let mut tokens = self.sampler.probe_prompt.clone();
        tokens.append(Tokens::sampled(sampled.ids));
        let total_gap = |adapter: Option<&Adapter>| -> Result<f64> {
            let trainer_logprobs = self.workers.logprobs(adapter, &[to_sample(&tokens)])?.concat();
            let pairs = trainer_logprobs.iter().zip(&sampled.logprobs);
            Ok(pairs.map(|(trainer, server)| f64::from((trainer - server).abs())).sum())
        };

        gaps.tokens += sampled.logprobs.len();
        gaps.from_adapter += total_gap(Some(self.adapter))?;
        gaps.from_base += total_gap(None)?;
        Ok(())
    }

    fn max_tokens(&self) -> usize {
        let room = self.sampler.episodes.budget.max_tokens - self.sampler.probe_prompt.len();
        PROBE_TOKENS.min(room)
    }

    /// The seed of a server's probe. The first probe has the number 1.
    fn seed(&self, number: u64) -> u64 {
        self.step * MAX_PROBES + number
    }
}

impl Gaps {
    /// What seems wrong with the server, as the rest of a sentence that starts with its URL.
    fn fault(&self, max_sampler_gap: f64) -> Option<String> {
        let from_adapter = self.from_adapter / self.tokens as f64;
        let from_base = self.from_base / self.tokens as f64;

        let fault = if from_adapter > NEGLIGIBLE_GAP && from_base < from_adapter / 2.0 {
            "accepted the adapter but samples from the base"
        } else if from_adapter > max_sampler_gap {
            "samples from another model than the trainer's"
        } else {
            return None;
        };
        Some(format!(
            "{fault}: its log-probabilities differ from the adapter's by {from_adapter:.3} a token, \
             and from the base's by {from_base:.3}"
        ))
    }
}
