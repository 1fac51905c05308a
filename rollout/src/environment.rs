use anyhow::{Result, ensure};
use arc_masking::{ChatFormat, Parsed, Tokens};
use arc_puzzles::Puzzle;
use arc_rewards::{Attempt, puzzle_variables};
use arc_sandbox::{Sandbox, Start};
use arc_traces::Message;

use crate::batch::Game;
use crate::budget::Budget;
use crate::episode::{Ending, Episode};
use crate::harness::Harness;
use crate::policy::{Policy, Reply, Transcript};
use crate::tool::answer_call;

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
}

impl Environment<'_> {
    /// Plays one episode, and runs its program. An `Err` is a failure of ours, and is no reward.
    pub fn play(&self, policy: &dyn Policy, game: &Game) -> Result<Episode> {
        let Game { task_id, puzzle, seed } = *game;
        let mut transcript = self.harness.opening(puzzle, self.format)?;
        let mut sampler_logprobs = Vec::new();
        let ending = if self.budget.admits(transcript.tokens.len()) {
            self.converse(policy, puzzle, seed, &mut transcript, &mut sampler_logprobs)?
        } else {
            Ending::PromptTooLong
        };
        let attempt = match (ending, transcript.conversation.turns().next_back()) {
            (Ending::Answered, Some(turn)) => {
                Attempt::of_answer(self.sandbox, &turn.content, puzzle)?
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
        policy: &dyn Policy,
        puzzle: &Puzzle,
        seed: u64,
        transcript: &mut Transcript,
        sampler_logprobs: &mut Vec<f32>,
    ) -> Result<Ending> {
        let mut player = policy.begin(puzzle, seed)?;
        let start = Start { variables: puzzle_variables(puzzle), seed, ..Start::default() };
        let mut session = self.sandbox.session(start);
        let mut is_last = false;
        loop {
            let room = self.budget.max_tokens - transcript.tokens.len();
            let reply = player.reply(transcript, room)?;
            let (tokens, Parsed { turn, attempts }) = self.read(reply, room, sampler_logprobs)?;
            let was_cut = tokens.ids().last() != Some(&self.format.stop_id());
            transcript.tokens.append(tokens);
            transcript.conversation.messages.push(Message::Assistant(turn));
            if was_cut || (is_last && !attempts.is_empty()) {
                return Ok(Ending::OutOfTokens);
            }
            if attempts.is_empty() {
                return Ok(Ending::Answered);
            }

            let results = attempts.iter().map(|attempt| answer_call(&mut session, attempt));
            let results = results.collect::<Result<Vec<_>>>()?;
            let Some(fitted) = self.budget.fit(self.format, transcript.tokens.len(), &results)?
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
