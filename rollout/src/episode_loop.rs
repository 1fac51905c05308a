//! Turns of a policy and replies of an environment, within a budget of tokens and tool calls.

use anyhow::{Result, ensure};
use arc_masking::{ChatFormat, Parsed, Tokens};
use arc_traces::{Message, ToolResult};

use crate::budget::Budget;
use crate::cancellation::CancellationToken;
use crate::env::{Env, EpisodeSpec};
use crate::parallel::in_parallel_after;
use crate::policy::{Agent, EpisodeStart, Policy, Reply};
use crate::segment::Segment;
use crate::trajectory::{Ending, Trajectory};

/// Plays episodes of any [`Env`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct EpisodeLoop<'a> {
    /// The student's format, in which the budget is counted.
    pub format: &'a ChatFormat,
    pub budget: Budget,
    /// Checked between turns.
    pub cancellation: &'a CancellationToken,
    /// Episodes of this job have been played before, so a small batch may fail whole.
    pub has_succeeded: bool,
}

impl<'a> EpisodeLoop<'a> {
    pub fn new(
        format: &'a ChatFormat,
        budget: Budget,
        cancellation: &'a CancellationToken,
    ) -> Self {
        Self { format, budget, cancellation, has_succeeded: false }
    }

    pub fn play_all(
        &self,
        policy: &dyn Policy,
        episodes: &[EpisodeSpec],
        take: impl FnMut(usize, Result<Trajectory>) -> Result<()>,
    ) -> Result<()> {
        let play = |index| self.play(policy, episodes[index], index);
        in_parallel_after(self.has_succeeded, episodes.len(), policy.concurrency(), play, take)
    }

    /// Plays one, as the `index`th of its batch. An `Err` is a failure of ours, and is no reward.
    pub fn play(
        &self,
        policy: &dyn Policy,
        episode: EpisodeSpec,
        index: usize,
    ) -> Result<Trajectory> {
        let EpisodeSpec { task, seed } = episode;
        let start = EpisodeStart { task_id: task.id(), input: task.input(), seed, index };
        self.run(policy.start(start)?, task.build(seed))
    }

    /// The agent is dropped before the reward is computed, which frees its place in the sampler.
    pub(crate) fn run(
        &self,
        agent: Box<dyn Agent + '_>,
        mut env: Box<dyn Env + '_>,
    ) -> Result<Trajectory> {
        let mut segment = Segment::open(env.reset()?, self.format)?;
        let ending = self.converse(agent, &mut *env, &mut segment)?;
        let outcome = env.finish(&segment.conversation, ending)?;
        Ok(Trajectory { segments: vec![segment], ending, outcome })
    }

    fn converse(
        &self,
        mut agent: Box<dyn Agent + '_>,
        env: &mut dyn Env,
        segment: &mut Segment,
    ) -> Result<Ending> {
        if !self.budget.admits(segment.tokens.len()) {
            return Ok(Ending::PromptTooLong);
        }
        let mut calls_left = self.budget.max_calls.unwrap_or(usize::MAX);
        let limit =
            |calls_left| if calls_left == 0 { Ending::OutOfCalls } else { Ending::OutOfTokens };
        loop {
            self.cancellation.check()?;
            let Some(Parsed { turn, attempts: calls }) = self.take_turn(&mut *agent, segment)?
            else {
                return Ok(Ending::OutOfTokens);
            };
            let mut replies = Vec::new();
            if calls.is_empty() {
                let Some(reply) = env.reply(&turn.content)? else { return Ok(Ending::Answered) };
                replies.push(Message::User(reply));
            }
            let is_free = |call: &Result<_, _>| call.as_ref().is_ok_and(|c| env.is_submission(c));
            let are_free: Vec<bool> = calls.iter().map(is_free).collect();
            if segment.is_forced && (calls.is_empty() || are_free.contains(&false)) {
                return Ok(limit(calls_left));
            }
            // A reply of the user counts as a call.
            calls_left -= replies.len();
            for (call, is_free) in calls.iter().zip(are_free) {
                replies.push(Message::Tool(match call {
                    _ if calls_left == 0 && !is_free => ToolResult::error("no calls are left"),
                    Err(cause) => ToolResult::error(&format!("the call cannot be read: {cause}")),
                    Ok(call) => env.call(call)?,
                }));
                calls_left = calls_left.saturating_sub(usize::from(!is_free));
            }
            if env.is_done() {
                return Ok(Ending::Answered);
            }
            let demand = env.last_turn(limit(calls_left));
            if !self.budget.append(self.format, segment, &replies, &demand, calls_left == 0)? {
                return Ok(Ending::OutOfTokens);
            }
        }
    }

    /// Adds the agent's turn, and returns it unless it was cut off. Sampled ids are decoded for
    /// the tools, and that text is never encoded again.
    fn take_turn(&self, agent: &mut dyn Agent, segment: &mut Segment) -> Result<Option<Parsed>> {
        let room = self.budget.max_tokens - segment.tokens.len();
        let (tokens, parsed) = match agent.reply(segment, room)? {
            Reply::Sampled { ids, logprobs } => {
                ensure!(ids.len() == logprobs.len(), "an id of the sampler has no log-probability");
                ensure!(ids.len() <= room, "the sampler gave more tokens than it was asked for");
                segment.sampler_logprobs.extend(logprobs);
                let parsed = self.format.parse(&ids);
                (Tokens::sampled(ids), parsed)
            }
            Reply::Written { turn, was_cut } => {
                let mut tokens = self.format.turn(&turn)?;
                tokens.truncate(room.min(tokens.len() - usize::from(was_cut)));
                (tokens, Parsed { attempts: turn.calls.iter().cloned().map(Ok).collect(), turn })
            }
        };
        let is_whole = tokens.ids().last() == Some(&self.format.stop_id());
        segment.tokens.append(tokens);
        segment.conversation.messages.push(Message::Assistant(parsed.turn.clone()));
        Ok(is_whole.then_some(parsed))
    }
}
