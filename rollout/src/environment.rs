use anyhow::{Result, ensure};
use arc_masking::{ChatFormat, Parsed, Tokens};
use arc_rewards::{Attempt, misfit, puzzle_variables};
use arc_sandbox::{Sandbox, Start};
use arc_traces::Message;

use crate::batch::Game;
use crate::budget::Budget;
use crate::cancellation::CancellationToken;
use crate::episode::{Ending, Episode};
use crate::harness::{Answer, Harness};
use crate::policy::{Agent, Policy, Reply, Segment};
use crate::tool::{Tools, refusal, submitted};
use crate::wording::part;

/// Says what is wrong with a final answer, if it is not to be accepted.
pub type Review<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

/// ARC as a game for one player with a Python tool.
#[derive(Clone, Copy)]
pub struct Environment<'a> {
    /// The prompt and tools.
    pub harness: Harness,
    /// The size of an episode.
    pub budget: Budget,
    /// The student's format, in which the budget is counted.
    pub format: &'a ChatFormat,
    /// Runs the tool and the answer.
    pub sandbox: &'a Sandbox,
    /// Ends episodes between turns.
    pub halt: &'a CancellationToken,
}

impl Environment<'_> {
    /// Plays one episode, and runs its program. An `Err` is a failure of ours, and is no reward.
    pub fn play(&self, policy: &dyn Policy, game: &Game) -> Result<Episode> {
        let Game { task_id, puzzle, seed } = *game;
        let player = policy.begin(game)?;
        let mut transcript = self.harness.opening(puzzle, self.format)?;
        let start = Start { variables: puzzle_variables(puzzle), seed, ..Start::default() };
        let tools = Tools::new(self.harness, self.sandbox, start, puzzle.test_inputs.len());
        let review = |answer: &str| {
            if self.harness.check { misfit(self.sandbox, answer, puzzle) } else { Ok(None) }
        };
        let ending = self.converse(player, tools, &review, &mut transcript)?;

        let conversation = &mut transcript.conversation;
        let attempt = match (ending, self.harness.answer, conversation.turns().next_back()) {
            (Ending::Answered, Answer::Grid, _) => {
                Attempt::of_grids(submitted(conversation, puzzle))
            }
            (Ending::Answered, _, Some(turn)) => {
                Attempt::of_answer(self.sandbox, &turn.content, puzzle)?
            }
            (Ending::OutOfCalls, ..) => {
                Attempt::without_program(puzzle, "the episode's calls ran out")
            }
            _ => Attempt::without_program(puzzle, "the episode's tokens ran out"),
        };
        conversation.metadata.extend([
            ("task_id".to_owned(), task_id.into()),
            ("harness".to_owned(), self.harness.record()),
        ]);
        Ok(Episode { transcript, ending, attempt })
    }

    /// The same loop for a request that is no puzzle, with the Python tool and nothing else.
    pub fn assign(
        &self,
        player: Box<dyn Agent + '_>,
        request: String,
        seed: u64,
        review: Review,
    ) -> Result<(Segment, Ending)> {
        let harness = Harness::default();
        let mut transcript = Segment::new(request, harness.tools(), self.format)?;
        let tools = Tools::new(harness, self.sandbox, Start { seed, ..Start::default() }, 0);
        let ending = Self { harness, ..*self }.converse(player, tools, review, &mut transcript)?;
        Ok((transcript, ending))
    }

    fn converse(
        &self,
        mut player: Box<dyn Agent + '_>,
        mut tools: Tools,
        review: Review,
        transcript: &mut Segment,
    ) -> Result<Ending> {
        if !self.budget.admits(transcript.tokens.len()) {
            return Ok(Ending::PromptTooLong);
        }
        let mut calls_left = self.budget.max_calls.unwrap_or(usize::MAX);
        loop {
            self.halt.check()?;
            let Some(Parsed { turn, attempts }) = self.take_turn(&mut *player, transcript)? else {
                return Ok(Ending::OutOfTokens);
            };
            let only_submits =
                !attempts.is_empty() && attempts.iter().all(|call| tools.is_submission(call));
            let mut replies = Vec::new();
            if attempts.is_empty() {
                let Some(fault) = review(&turn.content)? else { return Ok(Ending::Answered) };
                replies.push(Message::User(part("rejected").replace("{fault}", &fault)));
            }
            if transcript.is_forced && !only_submits {
                return Ok(if calls_left == 0 { Ending::OutOfCalls } else { Ending::OutOfTokens });
            }
            // A program that is sent back counts as a call, and a submitted grid does not.
            calls_left -= replies.len();
            for attempt in &attempts {
                let is_free = tools.is_submission(attempt);
                replies.push(Message::Tool(match calls_left {
                    0 if !is_free => refusal("no calls are left"),
                    _ => tools.answer(attempt)?,
                }));
                calls_left = calls_left.saturating_sub(usize::from(!is_free));
            }
            if tools.has_every_grid() {
                return Ok(Ending::Answered);
            }
            let what = if calls_left == 0 { "calls" } else { "tokens" };
            let demand = part(&format!("last turn for {}", self.harness.answer.name()))
                .replace("{what}", what);
            if !self.budget.append(self.format, transcript, &replies, &demand, calls_left == 0)? {
                return Ok(Ending::OutOfTokens);
            }
        }
    }

    /// Adds the player's turn, and returns it unless it was cut off. Sampled ids are decoded for
    /// the tools, and that text is never encoded again.
    fn take_turn(
        &self,
        player: &mut dyn Agent,
        transcript: &mut Segment,
    ) -> Result<Option<Parsed>> {
        let room = self.budget.max_tokens - transcript.tokens.len();
        let (tokens, parsed) = match player.reply(transcript, room)? {
            Reply::Sampled { ids, logprobs } => {
                ensure!(
                    ids.len() == logprobs.len(),
                    "the sampler gave no log-probability for an id"
                );
                ensure!(ids.len() <= room, "the sampler gave more tokens than it was asked for");
                transcript.sampler_logprobs.extend(logprobs);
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
        transcript.tokens.append(tokens);
        transcript.conversation.messages.push(Message::Assistant(parsed.turn.clone()));
        Ok(is_whole.then_some(parsed))
    }
}
