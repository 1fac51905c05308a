//! Turns of a policy and replies of an environment, within a budget of tokens and tool calls.

use anyhow::{Result, ensure};
use arc_data::traces::{Message, ToolResult};
use arc_masking::{ChatFormat, Parsed, Tokens};

use crate::budget::Budget;
use crate::cancellation::CancellationToken;
use crate::contexts::{Contexts, Limits, Segmenting};
use crate::env::{Env, EpisodeSpec};
use crate::policy::{Agent, EpisodeStart, Policy, Reply};
use crate::scoring::score_group;
use crate::segment::Segment;
use crate::tool_errors::{NO_CALLS_LEFT, UNREADABLE_CALL};
use crate::trajectory::{Ending, Trajectory};
use crate::wording::wording;

/// Plays episodes of any [`Env`].
#[derive(Clone, Copy)]
pub struct EpisodeLoop<'a> {
    /// The student's format, in which the budget is counted.
    pub format: &'a ChatFormat,
    pub budget: Budget,
    pub segmenting: Segmenting<'a>,
    /// The most episodes that the environments can hold at once.
    pub concurrency: usize,
    /// Checked between turns.
    pub cancellation: &'a CancellationToken,
}

/// Why a segment ends.
enum Stop {
    Episode(Ending),
    Summary(String),
    /// A persona's report to the next.
    Report(String),
}

impl<'a> EpisodeLoop<'a> {
    pub fn new(
        format: &'a ChatFormat,
        budget: Budget,
        cancellation: &'a CancellationToken,
    ) -> Self {
        Self {
            format,
            budget,
            segmenting: Segmenting::default(),
            concurrency: usize::MAX,
            cancellation,
        }
    }

    /// Plays one episode as a group of its own. An `Err` is a failure of the infrastructure, and
    /// never a reward.
    pub fn play(&self, policy: &dyn Policy, episode: EpisodeSpec) -> Result<Trajectory> {
        let played = self.play_unscored(policy, episode, 0)?;
        if played.outcome.unscored.is_none() {
            return Ok(played);
        }
        score_group(episode.task, vec![played], self.format)?.remove(0)
    }

    /// Plays one episode, but leaves a reward that needs the whole group to the caller. `slot` is
    /// the episode's position in a wave.
    pub fn play_unscored(
        &self,
        policy: &dyn Policy,
        episode: EpisodeSpec,
        slot: usize,
    ) -> Result<Trajectory> {
        let agent = policy.start(EpisodeStart { seed: episode.start.seed, index: slot })?;
        self.run(agent, episode.task.build(episode.start))
    }

    /// The agent is dropped before the reward is computed, which frees its place in the sampler.
    pub fn run(
        &self,
        mut agent: Box<dyn Agent + '_>,
        mut env: Box<dyn Env + '_>,
    ) -> Result<Trajectory> {
        let (segments, ending) = self.play_segments(&mut *agent, &mut *env)?;
        let versions = agent.versions();
        drop(agent);
        let outcome = env.finish(&segments, ending)?;
        Ok(Trajectory { segments, ending, outcome, versions })
    }

    fn play_segments(
        &self,
        agent: &mut dyn Agent,
        env: &mut dyn Env,
    ) -> Result<(Vec<Segment>, Ending)> {
        let prompt = Segment::open(env.reset()?, self.format)?;
        let mut contexts = Contexts::new(prompt, self.budget, self.segmenting);
        let (mut segments, mut calls_left) =
            (Vec::new(), self.budget.max_calls.unwrap_or(usize::MAX));
        loop {
            let (mut segment, limits) = contexts.open(self.format)?;
            match limits.budget.admits(segment.tokens.len()) {
                false if segments.is_empty() => return Ok((vec![segment], Ending::PromptTooLong)),
                false => return Ok((segments, Ending::OutOfTokens)),
                true => {}
            }
            let stop = self.converse(agent, env, &mut segment, limits, &mut calls_left)?;
            let tokens = segment.tokens.len();
            segments.push(segment);
            match stop {
                Stop::Episode(ending) => return Ok((segments, ending)),
                Stop::Summary(text) => contexts.summarise(tokens, &text),
                Stop::Report(text) => contexts.hand_over(tokens, &text),
            }
            agent.next_segment();
        }
    }

    fn converse(
        &self,
        agent: &mut dyn Agent,
        env: &mut dyn Env,
        segment: &mut Segment,
        Limits { budget, may_summarise, gives_answer }: Limits,
        calls_left: &mut usize,
    ) -> Result<Stop> {
        let limit =
            |calls_left| if calls_left == 0 { Ending::OutOfCalls } else { Ending::OutOfTokens };
        loop {
            let Some(Parsed { turn, attempts: calls }) =
                self.take_turn(agent, env, segment, budget)?
            else {
                return Ok(Stop::Episode(Ending::OutOfTokens));
            };
            let mut replies = Vec::new();
            if calls.is_empty() {
                if !gives_answer {
                    return Ok(Stop::Report(turn.content));
                }
                let Some(reply) = env.reply(&turn.content)? else {
                    return Ok(Stop::Episode(Ending::Answered));
                };
                replies.push(Message::User(reply));
            }
            let is_free = |call: &Result<_, _>| call.as_ref().is_ok_and(|c| env.is_submission(c));
            let are_free: Vec<bool> = calls.iter().map(is_free).collect();
            if segment.is_forced && (calls.is_empty() || are_free.contains(&false)) {
                return Ok(Stop::Episode(limit(*calls_left)));
            }
            // A reply of the user counts as a call.
            *calls_left = calls_left.saturating_sub(replies.len());
            for (call, is_free) in calls.iter().zip(are_free) {
                replies.push(Message::Tool(match call {
                    _ if *calls_left == 0 && !is_free => ToolResult::error(NO_CALLS_LEFT),
                    Err(cause) => ToolResult::error(&format!("{UNREADABLE_CALL}: {cause}")),
                    Ok(call) => env.call(call)?,
                }));
                *calls_left = calls_left.saturating_sub(usize::from(!is_free));
            }
            if env.is_done() {
                return Ok(Stop::Episode(Ending::Answered));
            }
            let summarises = may_summarise && *calls_left > 0;
            let demand = match (summarises, gives_answer) {
                (true, _) => wording("summarise").to_owned(),
                (false, false) => wording("hand over now").to_owned(),
                (false, true) => env.last_turn(limit(*calls_left)),
            };
            if !budget.append(self.format, segment, &replies, &demand, *calls_left == 0)? {
                return Ok(Stop::Episode(Ending::OutOfTokens));
            }
            if summarises && std::mem::take(&mut segment.is_forced) {
                return self.take_summary(agent, env, segment, budget);
            }
        }
    }

    /// A turn that is no summary ends the episode, as one that does not give a demanded answer does.
    fn take_summary(
        &self,
        agent: &mut dyn Agent,
        env: &mut dyn Env,
        segment: &mut Segment,
        budget: Budget,
    ) -> Result<Stop> {
        Ok(match self.take_turn(agent, env, segment, budget)? {
            Some(Parsed { turn, attempts })
                if attempts.is_empty() && !turn.content.trim().is_empty() =>
            {
                Stop::Summary(turn.content)
            }
            _ => Stop::Episode(Ending::OutOfTokens),
        })
    }

    /// Adds the agent's turn, and returns it unless it was cut off. Sampled ids are decoded for
    /// the tools, and that text is never encoded again.
    fn take_turn(
        &self,
        agent: &mut dyn Agent,
        env: &mut dyn Env,
        segment: &mut Segment,
        budget: Budget,
    ) -> Result<Option<Parsed>> {
        self.cancellation.check()?;
        env.begin_turn();
        agent.observe(env, segment)?;
        let room = budget.max_tokens - segment.tokens.len();
        let (tokens, parsed, is_whole) = match agent.reply(segment, room)? {
            Reply::Sampled { ids, logprobs } => {
                ensure!(ids.len() == logprobs.len(), "an id of the sampler has no log-probability");
                ensure!(ids.len() <= room, "the sampler gave more tokens than it was asked for");
                segment.sampler_logprobs.extend(logprobs);
                let parsed = self.format.parse_next(&segment.conversation, &ids);
                let is_whole = ids.last().is_some_and(|id| self.format.stop_ids().contains(id));
                (Tokens::sampled(ids), parsed, is_whole)
            }
            Reply::Written { turn, was_cut } => {
                let mut tokens = self.format.next_turn(&segment.conversation, &turn)?;
                // Its last token does not tell: in Harmony a stop token follows each of its calls.
                let is_whole = !was_cut && tokens.len() <= room;
                tokens.truncate(room.min(tokens.len() - usize::from(was_cut)));
                let attempts = turn.calls.iter().cloned().map(Ok).collect();
                (tokens, Parsed { attempts, turn }, is_whole)
            }
        };
        segment.tokens.append(tokens);
        segment.conversation.messages.push(Message::Assistant(parsed.turn.clone()));
        Ok(is_whole.then_some(parsed))
    }
}
