//! Plays one episode, and streams its text to a listener as it happens.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use arc_data::traces::Message;
use arc_envs::EnvTask;
use arc_envs::games::Watcher;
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

/// What a listener is told of an episode.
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
            messages_seen: AtomicUsize::new(0),
            streams_tokens: name != TEACHER && !job.config.samples_on_servers(Purpose::Eval),
        };
        let episode = episodes.play(&streaming, spec)?;
        streaming.report_new_messages(episode.last())?;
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

/// A policy that wraps another policy, and reports what that policy reads and writes.
struct Streaming<'a> {
    policy: &'a dyn Policy,
    format: &'a ChatFormat,
    listener: Listener<'a>,
    /// The number of the present segment's messages that need no more reporting.
    messages_seen: AtomicUsize,
    /// Whether the policy is asked for one token at a time. That is cheap only for the built-in
    /// sampler, which keeps its KV cache between requests.
    streams_tokens: bool,
}

impl Streaming<'_> {
    /// Reports the messages to the model that are new since the last call. The model's own turns were
    /// reported while it wrote them.
    fn report_new_messages(&self, segment: &Segment) -> Result<()> {
        let messages = &segment.conversation.messages;
        let first_new = self.messages_seen.swap(messages.len(), Ordering::Relaxed);
        for message in &messages[first_new..] {
            if !matches!(message, Message::Assistant(_)) {
                (self.listener)(Happening::Reads(message))?;
            }
        }
        Ok(())
    }

    /// Reports the text of tokens that the model wrote, without a final stop token.
    fn report_written(&self, ids: &[u32]) -> Result<()> {
        let text_ids = if self.ends_turn(ids) { &ids[..ids.len() - 1] } else { ids };
        (self.listener)(Happening::Writes(&self.format.decode(text_ids)))
    }

    fn ends_turn(&self, ids: &[u32]) -> bool {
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
        let streaming = self.streaming;
        streaming.report_new_messages(segment)?;

        let tokens_per_request = if streaming.streams_tokens { 1 } else { max_tokens };
        let mut context = segment.clone();
        let mut ids = Vec::new();
        let mut logprobs = Vec::new();
        let mut reported = 0;
        while ids.len() < max_tokens && !streaming.ends_turn(&ids) {
            match self.agent.reply(&context, tokens_per_request)? {
                Reply::Sampled { ids: new_ids, logprobs: new_logprobs } => {
                    ids.extend(&new_ids);
                    logprobs.extend(new_logprobs);
                    context.tokens.append(Tokens::sampled(new_ids));
                }
                Reply::Written { turn, was_cut } => {
                    let tokens = streaming.format.next_turn(&segment.conversation, &turn)?;
                    streaming.report_written(tokens.ids())?;
                    return Ok(Reply::Written { turn, was_cut });
                }
            }

            // A character may take several tokens, and is reported only once it is whole.
            let unreported = &ids[reported..];
            if !streaming.format.decode(unreported).ends_with(char::REPLACEMENT_CHARACTER) {
                streaming.report_written(unreported)?;
                reported = ids.len();
            }
        }

        streaming.report_written(&ids[reported..])?;
        Ok(Reply::Sampled { ids, logprobs })
    }

    fn next_segment(&mut self) {
        self.streaming.messages_seen.store(0, Ordering::Relaxed);
        self.agent.next_segment();
    }
}
