//! The loop of one episode: the policy takes a turn and the environment replies, until there is an
//! answer or the budget of tokens and tool calls is spent.
//!
//! When the budget runs low, the last reply ends with a demand for the answer. If the episode may
//! have several segments, the demand can instead be for a summary, or for a report to the next persona.

use anyhow::{Result, ensure};
use arc_data::traces::{Message, ToolCall, ToolResult, Turn};
use arc_masking::{ChatFormat, Parsed, Tokens};

use crate::budget::Budget;
use crate::cancellation::CancellationToken;
use crate::contexts::{Contexts, SegmentRules, Segmenting};
use crate::env::{Env, EpisodeSpec};
use crate::hint::{GivenTurn, Hint};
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

/// Who writes an episode's turns: its hint for as long as that lasts, and then the agent.
struct Writer<'w, 'h> {
    agent: &'w mut dyn Agent,
    hint: Hint<'h>,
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
        let mut agent = policy.start(start)?;

        let mut hint = episode.hint;
        loop {
            let mut env = episode.task.build(episode.start);
            let writer = &mut Writer { agent: &mut *agent, hint };
            let (segments, ending) = self.play_segments(writer, &mut *env)?;

            // A hint that ends the episode by itself has given the answer away, or has spent the
            // budget. The agent has not been asked yet, so the episode starts again with less.
            let first = &segments[0];
            if first.hint_tokens() > 0 && !first.tokens.trained().any(|is_trained| is_trained) {
                hint = hint.before_last_turn_of(&first.conversation);
                continue;
            }
            return finish(agent, env, segments, ending);
        }
    }

    /// Plays `agent` in `env` to the end.
    pub fn run(
        &self,
        mut agent: Box<dyn Agent + '_>,
        mut env: Box<dyn Env + '_>,
    ) -> Result<Trajectory> {
        let writer = &mut Writer { agent: &mut *agent, hint: Hint::default() };
        let (segments, ending) = self.play_segments(writer, &mut *env)?;
        finish(agent, env, segments, ending)
    }

    fn play_segments(
        &self,
        writer: &mut Writer,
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

            let end = self.play_segment(writer, env, &mut segment, rules, &mut calls_left)?;
            let segment_tokens = segment.tokens.len();
            segments.push(segment);
            match end {
                SegmentEnd::Episode(ending) => return Ok((segments, ending)),
                SegmentEnd::Summary(summary) => contexts.summarise(segment_tokens, &summary),
                SegmentEnd::Report(report) => contexts.hand_over(segment_tokens, &report),
            }
            writer.hint = Hint::default();
            writer.agent.next_segment();
        }
    }

    /// Alternates between the agent's turns and the environment's replies within one context.
    fn play_segment(
        &self,
        writer: &mut Writer,
        env: &mut dyn Env,
        segment: &mut Segment,
        rules: SegmentRules,
        calls_left: &mut usize,
    ) -> Result<SegmentEnd> {
        let budget = rules.budget;
        loop {
            let Some(Parsed { turn, attempts }) = self.take_turn(writer, env, segment, budget)?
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

            if segment.is_forced {
                // The solution goes on as if nothing had been demanded, so the agent takes over.
                writer.hint = Hint::default();
            }
            if demands_summary && segment.is_forced {
                // `is_forced` means that the answer was demanded, and a summary is not the answer.
                segment.is_forced = false;
                return self.take_summary(writer, env, segment, budget);
            }
        }
    }

    /// Takes the turn after a demand for a summary. A turn that is cut off, is empty or calls a tool
    /// ends the episode.
    fn take_summary(
        &self,
        writer: &mut Writer,
        env: &mut dyn Env,
        segment: &mut Segment,
        budget: Budget,
    ) -> Result<SegmentEnd> {
        if let Some(Parsed { turn, attempts }) = self.take_turn(writer, env, segment, budget)?
            && attempts.is_empty()
            && !turn.content.trim().is_empty()
        {
            return Ok(SegmentEnd::Summary(turn.content));
        }
        Ok(SegmentEnd::Episode(Ending::OutOfTokens))
    }

    /// Appends the next turn to `segment`, and returns the turn unless it was cut off.
    fn take_turn(
        &self,
        writer: &mut Writer,
        env: &mut dyn Env,
        segment: &mut Segment,
        budget: Budget,
    ) -> Result<Option<Parsed>> {
        self.cancellation.check()?;
        env.begin_turn();

        let turn_start = segment.tokens.len();
        if let Some(turn) = self.give_hint(&mut writer.hint, segment, budget)? {
            segment.conversation.messages.push(Message::Assistant(turn.clone()));
            let attempts = turn.calls.iter().cloned().map(Ok).collect();
            return Ok(Some(Parsed { attempts, turn: turn.clone() }));
        }
        writer.agent.observe(env, segment)?;
        self.ask_agent(writer.agent, segment, turn_start, budget)
    }

    /// Appends what `hint` gives of the next turn, and returns the turn if that is all of it. The hint
    /// ends early where it would leave no room for both another turn and an answer.
    fn give_hint<'h>(
        &self,
        hint: &mut Hint<'h>,
        segment: &mut Segment,
        budget: Budget,
    ) -> Result<Option<&'h Turn>> {
        let room = budget.max_tokens - segment.tokens.len();
        let room_for_hint = room.saturating_sub(2 * budget.answer_tokens);
        let given = hint.take_turn(&segment.conversation, self.format, room_for_hint)?;
        let Some(GivenTurn { ids, whole }) = given else { return Ok(None) };

        segment.tokens.append(Tokens::hint(ids));
        Ok(whole)
    }

    /// Has the agent write the turn that begins at the token `turn_start`, or the rest of that turn
    /// if a hint has opened it.
    ///
    /// Sampled ids are decoded for the tools, but that text is never encoded again. The trainer so
    /// gets exactly the tokens that were sampled.
    fn ask_agent(
        &self,
        agent: &mut dyn Agent,
        segment: &mut Segment,
        turn_start: usize,
        budget: Budget,
    ) -> Result<Option<Parsed>> {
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

                segment.sampler_logprobs.extend(logprobs);
                segment.tokens.append(Tokens::sampled(ids));
                self.format.parse_next(&segment.conversation, &segment.tokens.ids()[turn_start..])
            }
            Reply::Written { turn, was_cut } => {
                ensure!(segment.tokens.len() == turn_start, "only a sampler can continue a turn");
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

/// Has the environment compute the reward. The agent is dropped first, which frees its slot in the
/// sampler.
fn finish(
    agent: Box<dyn Agent + '_>,
    env: Box<dyn Env + '_>,
    segments: Vec<Segment>,
    ending: Ending,
) -> Result<Trajectory> {
    let versions = agent.versions();
    drop(agent);

    let outcome = env.finish(&segments, ending)?;
    Ok(Trajectory { segments, ending, outcome, versions })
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
