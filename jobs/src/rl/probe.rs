//! Checks that a server samples from the adapter that it was given. A small adapter moves
//! log-probabilities little more than rounding does, so no fixed bound would tell. The test is
//! whether the server's are nearer to the adapter's or to the base's.

use anyhow::Result;
use arc_data::files::failure;
use arc_masking::Tokens;
use arc_model::Adapter;
use arc_rollout::servers::Version;
use arc_trainer::ranks::WorkerGroup;

use super::group_sampler::GroupSampler;
use crate::datasets::to_sample;

const PROBE_TOKENS: usize = 64;
/// A server is refused only if it still looks wrong over this many probes together.
const MOST_PROBES: u64 = 6;
/// In fp32 the two can agree so closely that their order means nothing.
const NEGLIGIBLE: f64 = 1e-3;

impl GroupSampler<'_> {
    pub(super) fn probe(
        &self,
        workers: WorkerGroup,
        adapter: &Adapter,
        (version, servers): (&Version, Vec<usize>),
        step: u64,
    ) -> Result<()> {
        let prompt = self.probe_prompt;
        let room = PROBE_TOKENS.min(self.episodes.budget.max_tokens - prompt.len());

        let urls: Vec<&str> = version.urls().collect();
        let firsts = version.probe_all(&servers, prompt.ids(), room, step * MOST_PROBES + 1)?;
        'servers: for (server, first) in servers.into_iter().zip(firsts) {
            let (url, mut first) = (urls[server], Some(first));
            let (mut tokens, mut sums) = (0, [0.0; 2]);
            for probe in 1..=MOST_PROBES {
                let seed = step * MOST_PROBES + probe;
                let again = || version.probe(server, prompt.ids(), room, seed);
                let Some(sampled) = first.take().map_or_else(again, Ok)? else {
                    continue 'servers;
                };
                let vocabulary = workers.passes.decoder.config().vocabulary();
                if sampled.ids.iter().any(|&id| id as usize >= vocabulary) {
                    let message = format!("{url} samples tokens that the model does not have");
                    return Err(failure(message, "check its model"));
                }
                let mut whole = prompt.clone();
                whole.append(Tokens::sampled(sampled.ids));
                tokens += sampled.logprobs.len();
                for (sum, adapter) in sums.iter_mut().zip([Some(adapter), None]) {
                    let ours = workers.logprobs(adapter, &[to_sample(&whole)])?.concat();
                    let gaps = ours.iter().zip(&sampled.logprobs).map(|(a, b)| (a - b).abs());
                    *sum += gaps.map(f64::from).sum::<f64>();
                }
                let [from_adapter, from_base] = sums.map(|sum| sum / tokens as f64);
                let fault = if from_adapter > NEGLIGIBLE && from_base < from_adapter / 2.0 {
                    "accepted the adapter but samples from the base"
                } else if from_adapter > self.settings.max_sampler_gap {
                    "samples from another model than the trainer's"
                } else {
                    continue 'servers;
                };
                if probe == MOST_PROBES {
                    let message = format!(
                        "{url} {fault}: its log-probabilities differ from the adapter's by \
                         {from_adapter:.3} a token, and from the base's by {from_base:.3}"
                    );
                    return Err(failure(
                        message,
                        "check its model and its log, or let `rl` start the servers",
                    ));
                }
            }
        }
        Ok(())
    }
}
