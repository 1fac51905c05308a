//! One episode, told as it happens.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use arc_masking::{ChatFormat, Tokens};
use arc_puzzles::Problem;
use arc_rollout::{Agent, Episode, Game, Policy, Reply, Segment};
use arc_traces::Message;

use crate::checkpoints::STAGES;
use crate::eval::TEACHER;
use crate::job::Job;
use crate::sampling::Student;

/// What `solve` is asked for.
pub struct Solving<'a> {
    /// What is played.
    pub task: &'a Problem,
    /// The paths that hold its answers, which the sandbox must not see.
    pub hidden: Vec<PathBuf>,
    /// Who plays, named as for `eval`. By default the run's last stage that has an adapter.
    pub checkpoint: Option<&'a str>,
}

/// The next piece of an episode.
pub enum Happening<'a> {
    /// More of the player's turn.
    Writes(&'a str),
    /// A message to the player: the prompt, a tool's result or a review.
    Reads(&'a Message),
}

type Listener<'a> = &'a (dyn Fn(Happening) -> Result<()> + Sync);

impl Job {
    /// Plays one episode at `eval.temperature`. Only a teacher's paid replies are stored.
    pub fn solve(&self, solving: Solving, listener: Listener) -> Result<Episode> {
        let Solving { task, hidden, checkpoint } = solving;
        let newest = || STAGES.into_iter().rfind(|stage| self.find_adapter(stage).is_ok());
        let name = checkpoint.or_else(newest).unwrap_or("base");
        let adapter = self.adapter_of(name)?;
        self.progress.note(format!("{name} plays {}", task.id));
        let sandbox = self.start_sandbox_hiding(hidden)?;
        let environment = self.environment(&sandbox);
        let games = [Game::new(&task.id, &task.puzzle, &[self.config.run.seed])];
        let play = |policy: &dyn Policy| {
            let (format, told, samples) = (&self.format, AtomicUsize::new(0), name != TEACHER);
            let narrator = Narrator { policy, format, listener, told, samples };
            let episode = environment.play(&narrator, &games[0])?;
            narrator.catch_up(&episode.segment).map(|()| episode)
        };
        if name == TEACHER {
            let faculty = self.faculty(true, &self.config.run.dir.join("solve"), &|_| true)?;
            let episode = faculty.with_policy(None, play);
            faculty.report();
            return episode;
        }
        self.check_own(adapter.as_deref())?;
        let decoder = self.load_decoder()?;
        let adapter = adapter.map(|folder| self.load_adapter(&folder, &decoder)).transpose()?;
        let (workers, temperature) = (self.workers(&decoder), self.config.eval.temperature);
        let student = Student { workers, adapter: adapter.as_ref(), temperature, faculty: None };
        self.with_sampler(student, &games, play)
    }
}

/// A policy that tells what another one reads and writes.
struct Narrator<'a> {
    policy: &'a dyn Policy,
    format: &'a ChatFormat,
    listener: Listener<'a>,
    /// How many messages have been dealt with.
    told: AtomicUsize,
    /// A sampler keeps its cache, so it can be asked for one token at a time.
    samples: bool,
}

impl Narrator<'_> {
    fn catch_up(&self, segment: &Segment) -> Result<()> {
        let messages = &segment.conversation.messages;
        let new = &messages[self.told.swap(messages.len(), Ordering::Relaxed)..];
        let mut read = new.iter().filter(|message| !matches!(message, Message::Assistant(_)));
        read.try_for_each(|message| (self.listener)(Happening::Reads(message)))
    }

    fn tell(&self, ids: &[u32]) -> Result<()> {
        let ids = ids.strip_suffix(&[self.format.stop_id()]).unwrap_or(ids);
        (self.listener)(Happening::Writes(&self.format.decode(ids)))
    }
}

impl Policy for Narrator<'_> {
    fn concurrency(&self) -> usize {
        1
    }

    fn begin<'a>(&'a self, game: &Game<'a>) -> Result<Box<dyn Agent + 'a>> {
        Ok(Box::new(Narrated { narrator: self, player: self.policy.begin(game)? }))
    }
}

struct Narrated<'a> {
    narrator: &'a Narrator<'a>,
    player: Box<dyn Agent + 'a>,
}

impl Agent for Narrated<'_> {
    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let narrator @ Narrator { format, samples, .. } = self.narrator;
        narrator.catch_up(segment)?;
        let mut so_far = segment.clone();
        let (mut ids, mut logprobs, mut told) = (Vec::new(), Vec::new(), 0);
        while ids.len() < max_tokens && ids.last() != Some(&format.stop_id()) {
            match self.player.reply(&so_far, if *samples { 1 } else { max_tokens })? {
                Reply::Sampled { ids: more, logprobs: theirs } => {
                    ids.extend(&more);
                    logprobs.extend(theirs);
                    so_far.tokens.append(Tokens::sampled(more));
                }
                Reply::Written { turn, was_cut } => {
                    narrator.tell(format.turn(&turn)?.ids())?;
                    return Ok(Reply::Written { turn, was_cut });
                }
            }
            // A character may take several tokens.
            if !format.decode(&ids[told..]).ends_with(char::REPLACEMENT_CHARACTER) {
                narrator.tell(&ids[std::mem::replace(&mut told, ids.len())..])?;
            }
        }
        narrator.tell(&ids[told..])?;
        Ok(Reply::Sampled { ids, logprobs })
    }
}
