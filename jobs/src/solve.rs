//! One episode, streamed as it happens.

use arc_envs::games::Watcher;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use arc_data::traces::Message;
use arc_envs::EnvTask;
use arc_masking::{ChatFormat, Tokens};
use arc_rollout::{
    Agent, Env, EpisodeSpec, EpisodeStart, Escalation, Policy, Reply, Segment, Trajectory,
};
use arc_runfolder::TEACHER;
use arc_settings::Purpose;

use crate::environments::Environments;
use crate::inference::{check_sampling, publish, start_student};
use crate::job::Job;
use crate::teachers::Teachers;

pub enum Happening<'a> {
    /// More of the model's turn.
    Writes(&'a str),
    /// A message to the agent: the prompt, a tool's result or a review.
    Reads(&'a Message),
}

pub(crate) type Listener<'a> = &'a (dyn Fn(Happening) -> Result<()> + Sync);

/// Who is told of an episode while it is played.
#[derive(Clone, Copy)]
pub struct Audience<'a> {
    pub listener: Listener<'a>,
    /// Is shown each step, if the task is a game.
    pub watcher: Option<Watcher<'a>>,
}

/// Plays one episode, sampled as `[eval]` says. Only a teacher's paid replies are stored.
///
/// `hidden` names the files that hold the task's answers. `checkpoint` is named as for `eval`, and is
/// by default the run's last stage that has an adapter.
pub fn solve(
    job: &Job,
    task: &EnvTask,
    hidden: Vec<PathBuf>,
    checkpoint: Option<&str>,
    audience: Audience,
) -> Result<Trajectory> {
    let mut environments = Environments::load(job, [task])?;
    environments.hidden = hidden;
    environments.watcher = audience.watcher;

    let run = job.run_folder();
    let name = checkpoint.or_else(|| run.last_stage()).unwrap_or("base");
    let adapter = run.adapter_of(name)?;
    run.progress.note(format!("{name} plays {}", task.id()));
    if let Some(folder) = &adapter {
        run.compare_prompts(folder, &run.open_adapter(folder)?, environments.preambles());
    }

    let builder = environments.builder(task)?;
    let episodes = environments.episodes();
    let spec = EpisodeSpec::new(&*builder, &[run.seed()]);
    let play = |policy: &dyn Policy| {
        let streaming = Streaming {
            policy,
            format: episodes.format,
            listener: audience.listener,
            told: AtomicUsize::new(0),
            samples: name != TEACHER && !job.config.samples_on_servers(Purpose::Eval),
        };
        let episode = episodes.play(&streaming, spec)?;
        streaming.catch_up(episode.last())?;
        Ok(episode)
    };

    if name == TEACHER {
        check_sampling(job, Purpose::TeacherEval)?;
        let clients = Teachers::of(job).connect(true, &run.dir().join("solve"), &|_| true)?;
        let episode = match clients.escalation() {
            Some(second) => play(&Escalation { first: clients.teacher(), second }),
            None => play(clients.teacher()),
        };
        clients.report();
        return episode;
    }

    let mut student = start_student(job, adapter.as_deref())?;
    publish(&mut *student, run, adapter.as_deref())?;
    let policy = student.continuous(1);
    let mut episode = None;
    student.resume(&mut || {
        episode = Some(play(&*policy)?);
        Ok(())
    })?;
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
