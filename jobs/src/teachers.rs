//! The models of a config that are not trained: its teacher, and the one that gives forced answers.

use arc_runfolder::Progress;
use std::path::Path;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_envs::puzzles::{Answer, Harness, PythonTool};
use arc_rollout::servers::{Teacher, TeacherApi, TeacherSettings, Usage};
use arc_rollout::{BuiltInTeacher, CancellationToken, EpisodePool, Policy};
use arc_settings::Config;
use serde_json::{Value, json};

use crate::inference::Inference;
use crate::job::Job;

/// The config's `[teacher]`, `[escalation]` and `[proposer]`.
#[derive(Clone, Copy)]
pub(crate) struct Teachers<'a> {
    pub(crate) config: &'a Config,
    pub(crate) progress: &'a Progress,
    pub(crate) cancellation: &'a CancellationToken,
}

pub(crate) struct TeacherClients<'a> {
    teachers: Teachers<'a>,
    /// `None` for the search, or where a student plays.
    teacher: Option<Teacher<'a>>,
    escalation: Option<Teacher<'a>>,
}

impl<'a> Teachers<'a> {
    pub(crate) fn of(job: &'a Job) -> Self {
        Self { config: &job.config, progress: &job.host.progress, cancellation: &job.cancellation }
    }

    /// The model of a section. Its replies are kept in `folder`, under the section's name.
    pub(crate) fn client(
        &self,
        section: (&'a str, &'a TeacherSettings),
        folder: &Path,
        is_open: &dyn Fn(u64) -> bool,
    ) -> Result<Teacher<'a>> {
        if section.1.api == TeacherApi::Search {
            let message = format!("`{}.api` is \"search\", and this needs a model", section.0);
            return Err(bad_input(message, r#"set it to "chat", "responses" or "harmony""#));
        }
        let ledger = folder.join(format!("{}-replies.jsonl", section.0));
        Teacher::new(section, &ledger, is_open, self.cancellation, self.progress.warner())
    }

    /// The clients for episodes of the teacher, or else of a student. Stored replies are kept for
    /// the seeds that are `is_open`.
    pub(crate) fn connect(
        &self,
        teacher_plays: bool,
        folder: &Path,
        is_open: &dyn Fn(u64) -> bool,
    ) -> Result<TeacherClients<'a>> {
        let (settings, harness) = (&self.config.teacher, &self.config.harness);
        let searches = teacher_plays && settings.api == TeacherApi::Search;
        if searches && (harness.python != PythonTool::Stateful || harness.answer != Answer::Program)
        {
            let message =
                "the search teacher needs the stateful `python` tool, and answers with a program";
            return Err(bad_input(message, "leave out `harness.python` and `harness.answer`"));
        }
        let envs = self.config.all_envs();
        if searches
            && (!envs.iter().any(|env| env.kind().has_built_in_teacher())
                || !self.config.harness.personas.is_empty())
        {
            let message = "the search teacher solves only puzzles and games, and plays no personas";
            return Err(bad_input(message, "name a model under `[teacher]`"));
        }
        if searches && settings.url != TeacherSettings::default().url {
            self.progress.warn("`teacher.url` is not used, as `teacher.api` is \"search\"");
        }
        let client = |section| self.client(section, folder, is_open);
        let teacher =
            (teacher_plays && !searches).then(|| client(("teacher", settings))).transpose()?;
        let second = self.config.escalation.as_ref().map(|second| client(("escalation", second)));
        Ok(TeacherClients { teachers: *self, teacher, escalation: second.transpose()? })
    }

    pub(crate) fn settings(&self) -> (&'a TeacherSettings, Option<&'a TeacherSettings>) {
        (&self.config.teacher, self.config.escalation.as_ref())
    }

    pub(crate) fn proposer(&self) -> Option<&'a TeacherSettings> {
        self.config.proposer.as_ref()
    }

    /// What decides the replies of the teacher, and of the escalation.
    pub(crate) fn behaviours(&self) -> [Value; 2] {
        [behaviour(&self.config.teacher), self.config.escalation.as_ref().map(behaviour).into()]
    }
}

/// What decides a model's replies. Where it runs, how fast and at what price do not.
fn behaviour(of: &TeacherSettings) -> Value {
    let TeacherSettings { api, model, temperature, images, extra, .. } = of;
    json!([api, model, temperature, of.reasoning_effort, of.builtin_python, images, extra])
}

impl TeacherClients<'_> {
    /// Probes the teacher's endpoint, and refuses one whose traces would be of no use.
    pub(crate) fn probe(&self) -> Result<()> {
        let Teachers { config, progress, .. } = self.teachers;
        let is_wanted = config.teacher.probe
            && config.harness.python != PythonTool::None
            && self.spent().is_none();
        let Some(teacher) = self.teacher.as_ref().filter(|_| is_wanted) else { return Ok(()) };
        let model = &config.teacher.model;
        let faults = teacher.probe(Harness::default().built_in_tools())?;
        if !faults.is_empty() {
            let message = format!(
                "{model} does not interleave thinking and tool calls: {}",
                faults.join("; ")
            );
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

    /// The model that gives the answers which the budget has to demand, if the config has one.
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

    /// The tokens and the cost of all models, as `of` counts each.
    pub(crate) fn bill(&self, of: impl Fn(&Teacher) -> Usage) -> (Usage, f64) {
        let (mut usage, mut cost) = (Usage::default(), 0.0);
        for model in self.models() {
            let own = of(model);
            cost += own.cost(model.settings);
            usage += own;
        }
        (usage, cost)
    }

    pub(crate) fn report(&self) {
        self.models().for_each(|model| self.teachers.progress.note(usage_note(model)));
    }

    /// Frees the stored replies of an episode that is done.
    pub(crate) fn forget(&self, seed: u64) {
        self.models().for_each(|model| model.forget(seed));
    }

    /// The key of a budget that has been reached.
    pub(crate) fn spent(&self) -> Option<String> {
        self.models().find_map(|model| model.spent())
    }

    fn models(&self) -> impl Iterator<Item = &Teacher<'_>> {
        self.teacher.iter().chain(&self.escalation)
    }
}

/// A model's tokens and cost so far, in one line.
pub(crate) fn usage_note(model: &Teacher) -> String {
    let usage @ Usage { replies, mended, unreadable, input_tokens, output_tokens } = model.usage();
    format!(
        "{} so far: {replies} replies ({mended} mended, {unreadable} unreadable), {input_tokens} \
         tokens read and {output_tokens} written, costing {:.2}",
        model.settings.model,
        usage.cost(model.settings)
    )
}
