//! The models of a config that are not trained: its teacher, and the one that forced answers go to.

use std::path::Path;

use anyhow::Result;
use arc_datasets::SearchTeacher;
use arc_files::{Fingerprint, bad_input};
use arc_rollout::{Answer, Escalation, Policy, PythonTool};
use arc_servers::{Teacher, TeacherApi, TeacherSettings, Usage};
use serde_json::{Value, json};

use crate::job::Job;

pub(crate) struct Faculty<'a> {
    job: &'a Job,
    /// `None` for the search, or where a student plays.
    teacher: Option<Teacher<'a>>,
    second: Option<Teacher<'a>>,
}

impl Job {
    /// The model of a section. Its replies are kept in `folder`, under the section's name.
    pub(crate) fn hire<'a>(
        &'a self,
        section: (&'a str, &'a TeacherSettings),
        folder: &Path,
        is_open: &dyn Fn(u64) -> bool,
    ) -> Result<Teacher<'a>> {
        if section.1.api == TeacherApi::Search {
            let message = format!("`{}.api` is \"search\", and this needs a model", section.0);
            return Err(bad_input(message, r#"set it to "chat", "responses" or "harmony""#));
        }
        let ledger = folder.join(format!("{}-replies.jsonl", section.0));
        Teacher::new(section, &ledger, is_open, &self.cancellation, self.progress.warner())
    }

    /// Those who are needed where `teacher_plays`, or else where a student does.
    pub(crate) fn faculty(
        &self,
        teacher_plays: bool,
        folder: &Path,
        is_open: &dyn Fn(u64) -> bool,
    ) -> Result<Faculty<'_>> {
        let (settings, harness) = (&self.config.teacher, self.config.harness);
        let searches = teacher_plays && settings.api == TeacherApi::Search;
        if searches && (harness.python != PythonTool::Stateful || harness.answer != Answer::Program)
        {
            let message =
                "the search teacher needs the stateful `python` tool, and answers with a program";
            return Err(bad_input(message, "leave out `harness.python` and `harness.answer`"));
        }
        if searches && settings.url != TeacherSettings::default().url {
            self.progress.warn("`teacher.url` is not used, as `teacher.api` is \"search\"");
        }
        let teacher =
            (teacher_plays && !searches).then(|| self.hire(("teacher", settings), folder, is_open));
        let teacher = teacher.transpose()?;
        let second = self
            .config
            .escalation
            .as_ref()
            .map(|second| self.hire(("escalation", second), folder, is_open));
        Ok(Faculty { job: self, teacher, second: second.transpose()? })
    }

    /// What traces call the teacher.
    pub(crate) fn teacher_name(&self) -> &str {
        let teacher = &self.config.teacher;
        if teacher.api == TeacherApi::Search { SearchTeacher::NAME } else { &teacher.model }
    }

    /// A fingerprint of all that decides the teacher's episodes, but for their tasks.
    pub(crate) fn teacher_stamp(&self) -> String {
        let (config, budget) = (&self.config, self.budget);
        let limits = (budget.max_tokens, budget.answer_tokens, budget.max_calls);
        let models = [behaviour(&config.teacher), config.escalation.as_ref().map(behaviour).into()];
        Fingerprint::of([
            json!([models, config.harness.record(), limits, config.run.seed]).to_string()
        ])
    }
}

/// What decides a model's replies. Where it runs, how fast and at what price do not.
pub(crate) fn behaviour(settings: &TeacherSettings) -> Value {
    let TeacherSettings {
        api,
        model,
        temperature,
        reasoning_effort,
        builtin_python,
        images,
        extra,
        ..
    } = settings;
    json!([api, model, temperature, reasoning_effort, builtin_python, images, extra])
}

impl Faculty<'_> {
    /// Probes the teacher's endpoint, and says what it finds.
    pub(crate) fn examine(&self) -> Result<()> {
        let Job { config, progress, .. } = self.job;
        let is_wanted = config.teacher.probe
            && config.harness.python != PythonTool::None
            && self.spent().is_none();
        let Some(teacher) = self.teacher.as_ref().filter(|_| is_wanted) else { return Ok(()) };
        let model = &config.teacher.model;
        match &teacher.probe()?[..] {
            [] => progress.note(format!("{model} interleaves thinking and tool calls")),
            faults => progress.warn(format!(
                "{model} does not interleave thinking and tool calls: {}. Check the server's \
                 reasoning parser and chat template, or for GPT-OSS use `api = \"harmony\"`",
                faults.join("; ")
            )),
        }
        Ok(())
    }

    /// Runs `work` with `student`, or else the teacher, and with forced answers escalated.
    pub(crate) fn with_policy<T>(
        &self,
        student: Option<&dyn Policy>,
        work: impl FnOnce(&dyn Policy) -> T,
    ) -> T {
        let teacher =
            self.teacher.as_ref().map_or(&SearchTeacher as &dyn Policy, |teacher| teacher);
        let first = student.unwrap_or(teacher);
        match &self.second {
            Some(second) => work(&Escalation { first, second }),
            None => work(first),
        }
    }

    /// The tokens and the cost of all models, as `of` counts each.
    pub(crate) fn bill(&self, of: impl Fn(&Teacher) -> Usage) -> (Usage, f64) {
        let (mut usage, mut cost) = (Usage::default(), 0.0);
        for (model, settings) in self.models() {
            let own = of(model);
            cost += own.cost(settings);
            usage += own;
        }
        (usage, cost)
    }

    /// Says what has been paid for so far.
    pub(crate) fn report(&self) {
        self.models()
            .for_each(|(model, settings)| self.job.progress.note(account(model, settings)));
    }

    pub(crate) fn forget(&self, seed: u64) {
        self.models().for_each(|(model, _)| model.forget(seed));
    }

    /// The key of a budget that has been reached.
    pub(crate) fn spent(&self) -> Option<String> {
        self.models().find_map(|(model, _)| model.spent())
    }

    fn models(&self) -> impl Iterator<Item = (&Teacher<'_>, &TeacherSettings)> {
        let config = &self.job.config;
        self.teacher.iter().zip([&config.teacher]).chain(self.second.iter().zip(&config.escalation))
    }
}

pub(crate) fn account(model: &Teacher, settings: &TeacherSettings) -> String {
    let usage @ Usage { replies, mended, unreadable, input_tokens, output_tokens } = model.usage();
    format!(
        "{} so far: {replies} replies ({mended} mended, {unreadable} unreadable), {input_tokens} \
         tokens read and {output_tokens} written, costing {:.2}",
        settings.model,
        usage.cost(settings)
    )
}
