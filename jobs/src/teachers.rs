//! The models that a config calls through an API, and does not train.
//!
//! The *teacher* plays episodes for distillation. The *escalation* model takes over for the last turn
//! of an episode whose budget forces an answer. The *proposer* suggests ideas for `synthesize`.

use std::path::Path;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_envs::puzzles::{Answer, Harness, PythonTool};
use arc_rollout::servers::{Teacher, TeacherApi, TeacherSettings, Usage};
use arc_rollout::{BuiltInTeacher, CancellationToken, EpisodePool, Policy};
use arc_runfolder::Progress;
use arc_settings::Config;
use serde_json::{Value, json};

use crate::inference::Inference;
use crate::job::Job;

/// The config's `[teacher]`, `[escalation]` and `[proposer]`, before any client is made.
#[derive(Clone, Copy)]
pub(crate) struct Teachers<'a> {
    config: &'a Config,
    progress: &'a Progress,
    cancellation: &'a CancellationToken,
}

/// The clients that a batch of episodes needs.
pub(crate) struct TeacherClients<'a> {
    teachers: Teachers<'a>,
    /// `None` if the teacher is the built-in search, or if a student plays.
    teacher: Option<Teacher<'a>>,
    escalation: Option<Teacher<'a>>,
}

impl<'a> Teachers<'a> {
    pub(crate) fn of(job: &'a Job) -> Self {
        Self { config: &job.config, progress: &job.host.progress, cancellation: &job.cancellation }
    }

    /// A client for a section of the config, which is given as its name and its settings.
    ///
    /// The client stores its replies in `folder`, under the section's name, so that a resumed job does
    /// not pay for them again. `is_open` says whether the episode with a given seed is still to be
    /// played, and so needs its stored replies.
    pub(crate) fn client(
        &self,
        section: (&'a str, &'a TeacherSettings),
        folder: &Path,
        is_open: &dyn Fn(u64) -> bool,
    ) -> Result<Teacher<'a>> {
        let (name, settings) = section;
        if settings.api == TeacherApi::Search {
            let message = format!("`{name}.api` is \"search\", and this needs a model");
            return Err(bad_input(message, r#"set it to "chat", "responses" or "harmony""#));
        }
        if settings.api == TeacherApi::Local {
            let hint = "run it on a server, or evaluate it in a run of its own, as `model.name`";
            return Err(bad_input("only `distill` can run a local teacher", hint));
        }
        let ledger = folder.join(format!("{name}-replies.jsonl"));
        Teacher::new(section, &ledger, is_open, self.cancellation, self.progress.warner())
    }

    /// The clients for episodes that the teacher plays, or else a student. `folder` and `is_open` are
    /// as for [`Teachers::client`].
    pub(crate) fn connect(
        &self,
        teacher_plays: bool,
        folder: &Path,
        is_open: &dyn Fn(u64) -> bool,
    ) -> Result<TeacherClients<'a>> {
        let mut clients = TeacherClients { teachers: *self, teacher: None, escalation: None };
        if teacher_plays && self.is_search() {
            self.check_search()?;
        } else if teacher_plays {
            let section = ("teacher", &self.config.teacher);
            clients.teacher = Some(self.client(section, folder, is_open)?);
        }
        if let Some(settings) = &self.config.escalation {
            clients.escalation = Some(self.client(("escalation", settings), folder, is_open)?);
        }
        Ok(clients)
    }

    /// Whether the teacher is the built-in search, and not a model.
    pub(crate) fn is_search(&self) -> bool {
        self.config.teacher.api == TeacherApi::Search
    }

    /// The settings of the teacher, and of the escalation model.
    pub(crate) fn settings(&self) -> (&'a TeacherSettings, Option<&'a TeacherSettings>) {
        (&self.config.teacher, self.config.escalation.as_ref())
    }

    pub(crate) fn proposer(&self) -> Option<&'a TeacherSettings> {
        self.config.proposer.as_ref()
    }

    /// For fingerprints: the settings that decide the replies of the teacher, and those of the
    /// escalation model, which are null if there is none.
    pub(crate) fn behaviours(&self) -> [Value; 2] {
        let teacher = behaviour(&self.config.teacher);
        let escalation = self.config.escalation.as_ref().map_or(Value::Null, behaviour);
        [teacher, escalation]
    }

    /// Refuses a config that the built-in search cannot play.
    fn check_search(&self) -> Result<()> {
        let harness = &self.config.harness;
        if harness.python != PythonTool::Stateful || harness.answer != Answer::Program {
            let message =
                "the search teacher needs the stateful `python` tool, and answers with a program";
            return Err(bad_input(message, "leave out `harness.python` and `harness.answer`"));
        }

        let envs = self.config.all_envs();
        let can_play_some = envs.iter().any(|env| env.kind().has_built_in_teacher());
        if !can_play_some || !harness.personas.is_empty() {
            let message = "the search teacher solves only puzzles and games, and plays no personas";
            return Err(bad_input(message, "name a model under `[teacher]`"));
        }

        if self.config.teacher.url != TeacherSettings::default().url {
            self.progress.warn("`teacher.url` is not used, as `teacher.api` is \"search\"");
        }
        Ok(())
    }
}

/// The settings that decide a model's replies. Its URL, concurrency and prices are not among them.
fn behaviour(settings: &TeacherSettings) -> Value {
    json!([
        settings.api,
        settings.model,
        settings.temperature,
        settings.reasoning_effort,
        settings.builtin_python,
        settings.images,
        settings.extra,
    ])
}

impl TeacherClients<'_> {
    /// Checks that the teacher's endpoint keeps thinking between tool calls. Traces from an endpoint
    /// that does not would be of no use, so it is refused.
    pub(crate) fn probe(&self) -> Result<()> {
        let Teachers { config, progress, .. } = self.teachers;
        let Some(teacher) = &self.teacher else { return Ok(()) };
        let has_python_tool = config.harness.python != PythonTool::None;
        if !config.teacher.probe || !has_python_tool || self.spent().is_some() {
            return Ok(());
        }

        let model = &config.teacher.model;
        let faults = teacher.probe(Harness::default().built_in_tools())?;
        if !faults.is_empty() {
            let faults = faults.join("; ");
            let message = format!("{model} does not interleave thinking and tool calls: {faults}");
            let hint = "check the server's reasoning parser and chat template, or for GPT-OSS use \
                `api = \"harmony\"`; `teacher.probe = false` goes on without this check";
            return Err(bad_input(message, hint));
        }
        progress.note(format!("{model} interleaves thinking and tool calls"));
        Ok(())
    }

    /// The teacher's model, or else the built-in search.
    pub(crate) fn teacher(&self) -> &dyn Policy {
        match &self.teacher {
            Some(model) => model,
            None => &BuiltInTeacher,
        }
    }

    /// The model that gives forced answers, if the config has one.
    pub(crate) fn escalation(&self) -> Option<&dyn Policy> {
        self.escalation.as_ref().map(|model| model as &dyn Policy)
    }

    /// Plays all the episodes of `pool` with `student`, or else with the teacher.
    pub(crate) fn play<'p>(
        &'p self,
        pool: EpisodePool<'p>,
        student: Option<&mut (dyn Inference<'_> + '_)>,
    ) -> Result<()> {
        let pool = pool.with_escalation(self.escalation());
        match student {
            Some(student) => student.play(&pool),
            None => pool.play_all(self.teacher()),
        }
    }

    /// The total usage and cost of the models. `usage_of` picks the part of a model's usage to count.
    pub(crate) fn bill(&self, usage_of: impl Fn(&Teacher) -> Usage) -> (Usage, f64) {
        let mut total_usage = Usage::default();
        let mut total_cost = 0.0;
        for model in self.models() {
            let usage = usage_of(model);
            total_cost += usage.cost(model.settings);
            total_usage += usage;
        }
        (total_usage, total_cost)
    }

    /// Tells the user each model's tokens and cost so far.
    pub(crate) fn report(&self) {
        for model in self.models() {
            self.teachers.progress.note(usage_note(model));
        }
    }

    /// Frees the replies of the episode with this seed, once its result has been stored.
    pub(crate) fn forget(&self, seed: u64) {
        for model in self.models() {
            model.forget(seed);
        }
    }

    /// The config key of a budget that is spent, such as `teacher.max_cost`, if any is spent.
    pub(crate) fn spent(&self) -> Option<String> {
        self.models().find_map(|model| model.spent())
    }

    fn models(&self) -> impl Iterator<Item = &Teacher<'_>> {
        self.teacher.iter().chain(&self.escalation)
    }
}

/// A model's tokens and cost so far, in one line.
pub(crate) fn usage_note(model: &Teacher) -> String {
    let name = &model.settings.model;
    let usage = model.usage();
    let cost = usage.cost(model.settings);
    let Usage { replies, mended, unreadable, input_tokens, output_tokens } = usage;
    format!(
        "{name} so far: {replies} replies ({mended} mended, {unreadable} unreadable), \
         {input_tokens} tokens read and {output_tokens} written, costing {cost:.2}"
    )
}
