//! The built-in sampler as a policy.

use anyhow::Result;
use arc_files::bad_input;
use arc_model::{Adapter, Decoder, Sampler, Sampling, Sequence};
use arc_puzzles::Puzzle;
use arc_rollout::{Environment, Episode, Game, Player, Policy, Reply, Transcript};

use crate::job::Job;

/// A model that plays.
#[derive(Clone, Copy)]
pub(crate) struct Student<'a> {
    pub(crate) decoder: &'a Decoder,
    pub(crate) adapter: Option<&'a Adapter>,
    pub(crate) temperature: f64,
}

impl Job {
    /// How many episodes the sampler's memory has room for.
    pub(crate) fn episodes_at_once(&self) -> Result<usize> {
        let bytes_per_token = self.shape.cached_per_token() * self.runtime().bytes_per_number();
        let each_gb = (bytes_per_token * self.budget.max_tokens) as f64 / f64::from(1 << 30);
        let fitting = (self.config.sampler.memory_gb / each_gb) as usize;
        if fitting == 0 {
            let message = format!(
                "one episode's cache takes {each_gb:.3} GiB, more than `sampler.memory_gb`"
            );
            return Err(bad_input(message, "raise it, or lower `episode.max_tokens`"));
        }
        Ok(fitting.min(self.config.sampler.max_episodes))
    }

    /// Plays the games. One that fails through a fault of ours is reported, and is `None`.
    pub(crate) fn play(
        &self,
        environment: Environment,
        student: Student,
        games: &[Game],
        mut take: impl FnMut(usize, Option<Episode>) -> Result<()> + Send,
    ) -> Result<()> {
        let sampling = Sampling {
            slots: self.episodes_at_once()?.min(games.len()),
            max_tokens: self.budget.max_tokens,
            temperature: student.temperature,
            stop_id: self.format.stop_id(),
        };
        student.decoder.serve(student.adapter, sampling, |sampler| {
            environment.play_all(&BuiltIn(sampler), games, |index, episode| {
                if let Err(error) = &episode {
                    let id = games[index].task_id;
                    self.progress.warn(format!("an episode of {id} is left out: {error:#}"));
                }
                take(index, episode.ok())
            })
        })
    }
}

struct BuiltIn<'a>(&'a Sampler);

impl Policy for BuiltIn<'_> {
    fn concurrency(&self) -> usize {
        self.0.slots()
    }

    fn begin<'a>(&'a self, _puzzle: &'a Puzzle, seed: u64) -> Result<Box<dyn Player + 'a>> {
        Ok(Box::new(Sampled(self.0.open(seed)?)))
    }
}

struct Sampled<'a>(Sequence<'a>);

impl Player for Sampled<'_> {
    fn reply(&mut self, transcript: &Transcript, max_tokens: usize) -> Result<Reply> {
        let completion = self.0.complete(transcript.tokens.ids(), max_tokens)?;
        Ok(Reply::Sampled { ids: completion.ids, logprobs: completion.logprobs })
    }
}
