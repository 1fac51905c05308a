//! The loop of one episode: the policy takes a turn and the environment replies, until there is an
//! answer or the budget of tokens and tool calls is spent.
//!
//! When the budget runs low, the last reply ends with a demand for the answer. If the episode may
//! have several segments, the demand can instead be for a summary, or for a report to the next persona.

use anyhow::{Result, ensure};
use arc_data::traces::{Message, ToolCall, ToolResult};
use arc_masking::{ChatFormat, Parsed, Tokens};

use crate::budget::Budget;
use crate::cancellation::CancellationToken;
use crate::contexts::{Contexts, SegmentRules, Segmenting};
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
    /// Is checked before each turn.
    pub cancellation: &'a CancellationToken,
}

/// Why a segment has ended.
enum SegmentEnd {
    /// The whole episode is over.
    Episode(Ending),
    /// The context is full, and the model has written this summary to go on from.
    Summary(String),
    /// A persona has written this report for the next persona.
    Report(String),
}

/// A tool call, or the reason why the model's attempt at a call cannot be parsed.
type CallAttempt = Result<ToolCall, String>;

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
        let start = EpisodeStart { seed: episode.start.seed, index: slot, group: None };
        let agent = policy.start(start)?;
        self.run(agent, episode.task.build(episode.start))
    }

    /// Plays `agent` in `env` to the end. The agent is dropped before the reward is computed, which
    /// frees its slot in the sampler.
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
        let mut calls_left = self.budget.max_calls.unwrap_or(usize::MAX);
        let mut segments = Vec::new();

        loop {
            let rules = contexts.rules();
            let mut segment = contexts.open_segment(self.format)?;
            if !rules.budget.admits(segment.tokens.len()) {
                if segments.is_empty() {
                    return Ok((vec![segment], Ending::PromptTooLong));
                }
                return Ok((segments, Ending::OutOfTokens));
            }

            let end = self.play_segment(agent, env, &mut segment, rules, &mut calls_left)?;
            let segment_tokens = segment.tokens.len();
            segments.push(segment);
            match end {
                SegmentEnd::Episode(ending) => return Ok((segments, ending)),
                SegmentEnd::Summary(summary) => contexts.summarise(segment_tokens, &summary),
                SegmentEnd::Report(report) => contexts.hand_over(segment_tokens, &report),
            }
            agent.next_segment();
        }
    }

    /// Alternates between the agent's turns and the environment's replies within one context.
    fn play_segment(
        &self,
        agent: &mut dyn Agent,
        env: &mut dyn Env,
        segment: &mut Segment,
        rules: SegmentRules,
        calls_left: &mut usize,
    ) -> Result<SegmentEnd> {
        let budget = rules.budget;
        loop {
            let Some(Parsed { turn, attempts }) = self.take_turn(agent, env, segment, budget)?
            else {
                return Ok(SegmentEnd::Episode(Ending::OutOfTokens));
            };

            // Once the answer has been demanded, any turn that does not give it ends the episode.
            let replies = if attempts.is_empty() {
                if !rules.gives_answer {
                    return Ok(SegmentEnd::Report(turn.content));
                }
                let Some(reply) = env.reply(&turn.content)? else {
                    return Ok(SegmentEnd::Episode(Ending::Answered));
                };
                if segment.is_forced {
                    return Ok(SegmentEnd::Episode(ending_at_limit(*calls_left)));
                }
                // A reply of the user counts as a call.
                *calls_left = calls_left.saturating_sub(1);
                vec![Message::User(reply)]
            } else {
                if segment.is_forced && !attempts.iter().all(|call| is_submission(env, call)) {
                    return Ok(SegmentEnd::Episode(ending_at_limit(*calls_left)));
                }
                run_calls(env, &attempts, calls_left)?
            };
            if env.is_done() {
                return Ok(SegmentEnd::Episode(Ending::Answered));
            }

            // The budget adds this demand to the replies only if tokens or calls are running out.
            let is_out_of_calls = *calls_left == 0;
            let demands_summary = rules.may_summarise && !is_out_of_calls;
            let demand = if demands_summary {
                wording("summarise").to_owned()
            } else if rules.gives_answer {
                env.last_turn(ending_at_limit(*calls_left))
            } else {
                wording("hand over now").to_owned()
            };
            if !budget.append_replies(self.format, segment, &replies, &demand, is_out_of_calls)? {
                return Ok(SegmentEnd::Episode(Ending::OutOfTokens));
            }

            if demands_summary && segment.is_forced {
                // `is_forced` means that the answer was demanded, and a summary is not the answer.
                segment.is_forced = false;
                return self.take_summary(agent, env, segment, budget);
            }
        }
    }

    /// Takes the turn after a demand for a summary. A turn that is cut off, is empty or calls a tool
    /// ends the episode.
    fn take_summary(
        &self,
        agent: &mut dyn Agent,
        env: &mut dyn Env,
        segment: &mut Segment,
        budget: Budget,
    ) -> Result<SegmentEnd> {
        if let Some(Parsed { turn, attempts }) = self.take_turn(agent, env, segment, budget)?
            && attempts.is_empty()
            && !turn.content.trim().is_empty()
        {
            return Ok(SegmentEnd::Summary(turn.content));
        }
        Ok(SegmentEnd::Episode(Ending::OutOfTokens))
    }

    /// Appends the agent's next turn to `segment`, and returns the turn unless it was cut off.
    ///
    /// Sampled ids are decoded for the tools, but that text is never encoded again. The trainer so
    /// gets exactly the tokens that were sampled.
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
        let is_complete;
        let parsed = match agent.reply(segment, room)? {
            Reply::Sampled { ids, logprobs } => {
                ensure!(
                    ids.len() == logprobs.len(),
                    "the sampler did not give one log-probability for each token"
                );
                ensure!(ids.len() <= room, "the sampler gave more tokens than it was asked for");
                is_complete = ids.last().is_some_and(|id| self.format.stop_ids().contains(id));

                let parsed = self.format.parse_next(&segment.conversation, &ids);
                segment.sampler_logprobs.extend(logprobs);
                segment.tokens.append(Tokens::sampled(ids));
                parsed
            }
            Reply::Written { turn, was_cut } => {
                let mut tokens = self.format.next_turn(&segment.conversation, &turn)?;
                // A stop token at the end would prove nothing: Harmony has one after each call.
                is_complete = !was_cut && tokens.len() <= room;

                // Rendering ends every turn with a stop token, which a cut turn must not keep.
                let written_length = tokens.len() - usize::from(was_cut);
                tokens.truncate(written_length.min(room));
                segment.tokens.append(tokens);
                let attempts = turn.calls.iter().cloned().map(Ok).collect();
                Parsed { attempts, turn }
            }
        };

        segment.conversation.messages.push(Message::Assistant(parsed.turn.clone()));
        Ok(is_complete.then_some(parsed))
    }
}

/// Runs the tool calls of one turn in order, and returns a result for each. A call that submits an
/// answer is free. Every other attempt uses up one of `calls_left`, even if it cannot be parsed.
fn run_calls(
    env: &mut dyn Env,
    attempts: &[CallAttempt],
    calls_left: &mut usize,
) -> Result<Vec<Message>> {
    let are_free: Vec<bool> = attempts.iter().map(|call| is_submission(env, call)).collect();

    let mut results = Vec::new();
    for (attempt, is_free) in attempts.iter().zip(are_free) {
        let result = match attempt {
            _ if *calls_left == 0 && !is_free => ToolResult::error(NO_CALLS_LEFT),
            Err(cause) => ToolResult::error(&format!("{UNREADABLE_CALL}: {cause}")),
            Ok(call) => env.call(call)?,
        };
        results.push(Message::Tool(result));
        if !is_free {
            *calls_left = calls_left.saturating_sub(1);
        }
    }
    Ok(results)
}

fn is_submission(env: &dyn Env, attempt: &CallAttempt) -> bool {
    attempt.as_ref().is_ok_and(|call| env.is_submission(call))
}

/// Which limit an episode has reached when its answer is demanded.
fn ending_at_limit(calls_left: usize) -> Ending {
    if calls_left == 0 { Ending::OutOfCalls } else { Ending::OutOfTokens }
}
