//! One episode, streamed as it happens.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use arc_data::traces::Message;
use arc_envs::EnvTask;
use arc_masking::{ChatFormat, Tokens};
use arc_rollout::{Agent, Env, EpisodeSpec, EpisodeStart, Policy, Reply, Segment, Trajectory};
use arc_runfolder::{RunFolder, TEACHER};
use arc_settings::Purpose;

use crate::setup::{Environments, Teachers, Workers};
use crate::student::{publish, start_student};

pub enum Happening<'a> {
    /// More of the model's turn.
    Writes(&'a str),
    /// A message to the agent: the prompt, a tool's result or a review.
    Reads(&'a Message),
}

pub(crate) type Listener<'a> = &'a (dyn Fn(Happening) -> Result<()> + Sync);

pub(crate) fn solve(
    (task, checkpoint): (&EnvTask, Option<&str>),
    listener: Listener,
    run: RunFolder,
    workers: Workers,
    teachers: Teachers,
    environments: &Environments,
) -> Result<Trajectory> {
    let name = checkpoint.or_else(|| run.last_stage()).unwrap_or("base");
    let adapter = run.adapter_of(name)?;
    run.progress.note(format!("{name} plays {}", task.id()));
    if let Some(folder) = &adapter {
        run.compare_prompts(folder, &run.open_adapter(folder)?, environments.preambles());
    }
    let (tasks, episodes) = (environments.builders([task])?, environments.episodes());
    let play = |policy: &dyn Policy| {
        let samples = name != TEACHER && !workers.config().samples_on_servers(Purpose::Eval);
        let (format, told) = (episodes.format, AtomicUsize::new(0));
        let streaming = Streaming { policy, format, listener, told, samples };
        let episode = episodes.play(&streaming, EpisodeSpec::new(&*tasks[0], &[run.seed()]), 0)?;
        streaming.catch_up(episode.last()).map(|()| episode)
    };
    if name == TEACHER {
        workers.check_sampling(Purpose::TeacherEval)?;
        let clients = teachers.connect(true, &run.dir().join("solve"), &|_| true)?;
        let episode = clients.with_policy(None, play);
        clients.report();
        return episode;
    }
    let (mut student, mut episode) = (start_student(workers, run, adapter.as_deref())?, None);
    publish(&mut *student, run, adapter.as_deref())?;
    student.serve(1, &mut |policy| play(policy).map(|played| episode = Some(played)))?;
    episode.context("no episode was played")
}

/// A policy that streams what another one reads and writes.
struct Streaming<'a> {
    policy: &'a dyn Policy,
    format: &'a ChatFormat,
    listener: Listener<'a>,
    /// How many messages have been dealt with.
    told: AtomicUsize,
    /// The built-in sampler keeps its cache, so it can be asked for one token at a time.
    samples: bool,
}

impl Streaming<'_> {
    fn catch_up(&self, segment: &Segment) -> Result<()> {
        let messages = &segment.conversation.messages;
        let new = &messages[self.told.swap(messages.len(), Ordering::Relaxed)..];
        let mut read = new.iter().filter(|message| !matches!(message, Message::Assistant(_)));
        read.try_for_each(|message| (self.listener)(Happening::Reads(message)))
    }

    fn tell(&self, ids: &[u32]) -> Result<()> {
        let ids = &ids[..ids.len() - usize::from(self.has_ended(ids))];
        (self.listener)(Happening::Writes(&self.format.decode(ids)))
    }

    fn has_ended(&self, ids: &[u32]) -> bool {
        ids.last().is_some_and(|id| self.format.stop_ids().contains(id))
    }
}

impl Policy for Streaming<'_> {
    fn concurrency(&self) -> usize {
        1
    }

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(Box::new(StreamingAgent { streaming: self, agent: self.policy.start(episode)? }))
    }
}

struct StreamingAgent<'a> {
    streaming: &'a Streaming<'a>,
    agent: Box<dyn Agent + 'a>,
}

impl Agent for StreamingAgent<'_> {
    fn observe(&mut self, env: &mut dyn Env, segment: &Segment) -> Result<()> {
        self.agent.observe(env, segment)
    }

    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let streaming @ Streaming { format, samples, .. } = self.streaming;
        streaming.catch_up(segment)?;
        let mut so_far = segment.clone();
        let (mut ids, mut logprobs, mut told) = (Vec::new(), Vec::new(), 0);
        while ids.len() < max_tokens && !streaming.has_ended(&ids) {
            match self.agent.reply(&so_far, if *samples { 1 } else { max_tokens })? {
                Reply::Sampled { ids: more, logprobs: theirs } => {
                    ids.extend(&more);
                    logprobs.extend(theirs);
                    so_far.tokens.append(Tokens::sampled(more));
                }
                Reply::Written { turn, was_cut } => {
                    streaming.tell(format.next_turn(&segment.conversation, &turn)?.ids())?;
                    return Ok(Reply::Written { turn, was_cut });
                }
            }
            // A character may take several tokens.
            if !format.decode(&ids[told..]).ends_with(char::REPLACEMENT_CHARACTER) {
                streaming.tell(&ids[std::mem::replace(&mut told, ids.len())..])?;
            }
        }
        streaming.tell(&ids[told..])?;
        Ok(Reply::Sampled { ids, logprobs })
    }

    fn next_segment(&mut self) {
        self.streaming.told.store(0, Ordering::Relaxed);
        self.agent.next_segment();
    }
}
