use anyhow::{Result, ensure};
use arc_masking::{ChatFormat, Parsed, Tokens};
use arc_rewards::{Attempt, puzzle_variables};
use arc_sandbox::{Sandbox, Start};
use arc_traces::Message;

use crate::batch::Game;
use crate::budget::Budget;
use crate::episode::{Ending, Episode};
use crate::halt::Halt;
use crate::harness::Harness;
use crate::policy::{Player, Policy, Reply, Transcript};
use crate::tool::{answer_call, refusal};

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
    pub halt: &'a Halt,
}

impl Environment<'_> {
    /// Plays one episode, and runs its program. An `Err` is a failure of ours, and is no reward.
    pub fn play(&self, policy: &dyn Policy, game: &Game) -> Result<Episode> {
        let Game { task_id, puzzle, .. } = *game;
        let player = policy.begin(game)?;
        let mut transcript = self.harness.opening(puzzle, self.format)?;
        let mut sampler_logprobs = Vec::new();
        let ending = if self.budget.admits(transcript.tokens.len()) {
            self.converse(player, game, &mut transcript, &mut sampler_logprobs)?
        } else {
            Ending::PromptTooLong
        };
        let attempt = match (ending, transcript.conversation.turns().next_back()) {
            (Ending::Answered, Some(turn)) => {
                Attempt::of_answer(self.sandbox, &turn.content, puzzle)?
            }
            (Ending::OutOfCalls, _) => {
                Attempt::without_program(puzzle, "the episode's calls ran out")
            }
            _ => Attempt::without_program(puzzle, "the episode's tokens ran out"),
        };
        transcript.conversation.metadata.extend([
            ("task_id".to_owned(), task_id.into()),
            ("harness".to_owned(), self.harness.record()),
        ]);
        Ok(Episode { transcript, sampler_logprobs, ending, attempt })
    }

    fn converse(
        &self,
        mut player: Box<dyn Player + '_>,
        &Game { puzzle, seed, .. }: &Game,
        transcript: &mut Transcript,
        sampler_logprobs: &mut Vec<f32>,
    ) -> Result<Ending> {
        let start = Start { variables: puzzle_variables(puzzle), seed, ..Start::default() };
        let mut session = self.sandbox.session(start);
        let (mut is_last, mut calls_left) = (false, self.budget.max_calls.unwrap_or(usize::MAX));
        loop {
            self.halt.check()?;
            let room = self.budget.max_tokens - transcript.tokens.len();
            let reply = player.reply(transcript, room)?;
            let (tokens, Parsed { turn, attempts }) = self.read(reply, room, sampler_logprobs)?;
            let was_cut = tokens.ids().last() != Some(&self.format.stop_id());
            transcript.tokens.append(tokens);
            transcript.conversation.messages.push(Message::Assistant(turn));
            match (was_cut, attempts.is_empty(), is_last) {
                (false, true, _) => return Ok(Ending::Answered),
                (false, false, false) => {}
                (false, false, true) if calls_left == 0 => return Ok(Ending::OutOfCalls),
                _ => return Ok(Ending::OutOfTokens),
            }

            let mut results = Vec::new();
            for attempt in &attempts {
                results.push(match calls_left {
                    0 => refusal("no calls are left"),
                    _ => answer_call(&mut session, attempt)?,
                });
                calls_left = calls_left.saturating_sub(1);
            }
            let used = transcript.tokens.len();
            let Some(fitted) = self.budget.fit(self.format, used, &results, calls_left == 0)?
            else {
                return Ok(Ending::OutOfTokens);
            };
            transcript.tokens.append(fitted.tokens);
            transcript.conversation.messages.extend(fitted.messages);
            is_last = fitted.is_last;
        }
    }

    /// Sampled ids are decoded for the tool, and that text is never encoded again.
    fn read(
        &self,
        reply: Reply,
        room: usize,
        all_logprobs: &mut Vec<f32>,
    ) -> Result<(Tokens, Parsed)> {
        match reply {
            Reply::Sampled { ids, logprobs } => {
                ensure!(
                    ids.len() == logprobs.len(),
                    "the sampler gave no log-probability for an id"
                );
                ensure!(ids.len() <= room, "the sampler gave more tokens than it was asked for");
                all_logprobs.extend(logprobs);
                let parsed = self.format.parse(&ids);
                Ok((Tokens::sampled(ids), parsed))
            }
            Reply::Written(turn) => {
                let mut tokens = self.format.turn(&turn)?;
                tokens.truncate(room);
                Ok((
                    tokens,
                    Parsed { attempts: turn.calls.iter().cloned().map(Ok).collect(), turn },
                ))
            }
        }
    }
}
