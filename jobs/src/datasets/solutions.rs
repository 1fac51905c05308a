//! Reads the traces of `rl.hints`, and finds the task that each of them solves.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, anyhow};
use arc_data::files::bad_input;
use arc_data::traces::{Conversation, Message, Rejection, Turn};
use arc_envs::{EnvTask, PromptIndex, ROW_KEY};
use arc_rewards::extract_program;
use arc_rollout::Solution;

use super::samples::screen_ending;
use super::tasks::Datasets;
use crate::curation::{Complaints, Curator, Filters};

/// By the id of the task.
pub(crate) type Solutions = HashMap<String, Solution>;

const OTHER_TASK: &str = "not of a training task";

/// Recognises the traces of RL's tasks.
struct TaskFinder<'a> {
    by_prompt: PromptIndex,
    by_id: HashMap<&'a str, &'a EnvTask>,
}

impl Datasets<'_> {
    /// A solution for each of `tasks` that has one. Of several, the shortest is taken, which leaves
    /// most of the episode's budget to the student.
    pub(crate) fn solutions(&self, tasks: &[EnvTask]) -> Result<Solutions> {
        let files = &self.config.rl.hints.traces;
        let mut solutions = Solutions::new();
        if files.is_empty() {
            return Ok(solutions);
        }

        let by_id = tasks.iter().map(|task| (task.id(), task)).collect();
        let finder = TaskFinder { by_prompt: self.prompt_index(tasks)?, by_id };
        let screen = |trace: &Conversation| finder.screen(trace);
        let curator = Curator {
            reading: self.read_options()?,
            filters: Filters { strict: self.config.sft.strict, ..Filters::default() },
            screen: Some(&screen),
            ..Curator::default()
        };

        let envs = self.config.all_envs();
        let mut complaints = Complaints::default();
        let mut all_answer = 0;
        let audit = curator.run(files, |place, verdict| {
            let trace = match verdict {
                Ok(kept) => kept.conversation,
                Err(rejection) if rejection.reason == OTHER_TASK => return Ok(()),
                Err(rejection) => {
                    if let Some(complaint) = complaints.about(place, &rejection) {
                        self.progress.warn(complaint);
                    }
                    return Ok(());
                }
            };

            let Some(task) = finder.task_of(&trace) else { return Ok(()) };
            let has_state = envs.iter().any(|env| env.name == task.env && env.has_state());
            let solution = self.solution_in(&trace, has_state)?;
            if solution.tokens() == 0 {
                all_answer += 1;
            } else if solutions
                .get(task.id())
                .is_none_or(|known| solution.tokens() < known.tokens())
            {
                solutions.insert(task.id().to_owned(), solution);
            }
            Ok(())
        })?;

        let mut left_out = audit.dropped.clone();
        left_out.insert("nothing before the answer", all_answer);
        let summary = summarise(solutions.len(), tasks.len(), &left_out);
        if solutions.is_empty() {
            let hint = "give it successful traces of `rl.tasks`, with thinking or tool calls before \
                        their answers";
            return Err(bad_input(summary, hint));
        }

        self.progress.note(summary);
        for warning in audit.warnings_under(Some(&self.config.harness_record())) {
            self.progress.warn(warning);
        }
        Ok(solutions)
    }

    /// A hint lies within an episode's first context, so later segments only tell what the answer is.
    ///
    /// In an environment that `has_state`, the answer is the last action, whatever is said after it.
    fn solution_in(&self, trace: &Conversation, has_state: bool) -> Result<Solution> {
        let last_text = trace.turns().last().map_or("", |turn| &turn.content);
        let answer = extract_program(last_text).unwrap_or_else(|| last_text.to_owned());

        let segments = trace.earlier_segments().map_err(|rejection| anyhow!(rejection.detail))?;
        let (_, completion) = segments.first().unwrap_or(trace).prompt_and_completion();
        let mut turns: Vec<&Turn> = completion
            .iter()
            .filter_map(|message| match message {
                Message::Assistant(turn) => Some(turn),
                _ => None,
            })
            .collect();
        if has_state
            && let Some(last_action) = turns.iter().rposition(|turn| !turn.calls.is_empty())
        {
            turns.truncate(last_action + 1);
        }
        Solution::new(&turns, &answer, self.format)
    }
}

/// `left_out` has the number of traces for each reason.
fn summarise(solved: usize, tasks: usize, left_out: &BTreeMap<&str, usize>) -> String {
    let mut summary = format!("`rl.hints` has a solution of {solved} of {tasks} tasks");
    for (reason, count) in left_out.iter().filter(|(_, count)| **count > 0) {
        summary += &format!("; {count} traces left out ({reason})");
    }
    summary
}

impl<'a> TaskFinder<'a> {
    /// Drops a trace that is no solution of one of the tasks.
    fn screen(&self, trace: &Conversation) -> Result<(), Rejection> {
        if self.task_of(trace).is_none() {
            return Err(Rejection::new(
                OTHER_TASK,
                "neither its prompt nor its `task_id` is known",
            ));
        }
        if trace.has_failed() {
            return Err(Rejection::new("failed episode", "it is no solution"));
        }
        screen_ending(trace)
    }

    /// A trace with a row key is of that row, whatever its id.
    fn task_of(&self, trace: &Conversation) -> Option<&'a EnvTask> {
        let named = || trace.task_id().filter(|_| !trace.metadata.contains_key(ROW_KEY));
        let id = self.by_prompt.task_of(trace).cloned().or_else(named)?;
        self.by_id.get(id.as_str()).copied()
    }
}
