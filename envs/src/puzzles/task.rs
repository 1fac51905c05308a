//! Puzzles as a kind of task.

use std::sync::Arc;

use anyhow::{Context, Result};
use arc_data::puzzles::{Problem, Variation};
use arc_data::traces::Message;
use arc_rollout::EnvBuilder;
use serde_json::{Value, json};

use super::env::PuzzleEnvBuilder;
use crate::kind::{TaskKind, TaskReading};
use crate::resources::{EnvResources, TaskSettings};
use crate::source::TaskSource;
use crate::task::Task;

/// A square can be turned and mirrored in this many ways.
const SYMMETRIES: u64 = 8;

pub(crate) struct Puzzles;

impl TaskKind for Puzzles {
    fn name(&self) -> &'static str {
        "puzzles"
    }

    fn description(&self) -> &'static str {
        "ARC puzzles."
    }

    fn read(&self, source: &TaskSource, reading: TaskReading) -> Result<Vec<Arc<dyn Task>>> {
        let problems = match &source.generate {
            Some(generation) => generation.tasks()?.iter().map(Problem::from).collect(),
            None if reading.needs_answers => {
                reading.catalog.tasks(&source.source)?.iter().map(Problem::from).collect()
            }
            None => reading.catalog.problems(&source.source)?,
        };
        let picked = source.pick(problems, |problem| &problem.id)?;
        Ok(picked.into_iter().map(|problem| Arc::new(problem) as Arc<dyn Task>).collect())
    }

    fn check_generation(&self, source: &TaskSource) -> Result<()> {
        if let Some(generation) = &source.generate {
            generation.chosen()?;
        }
        Ok(())
    }

    fn reward_name(&self, _: TaskSettings) -> Option<&'static str> {
        Some("exact_match")
    }

    fn has_python_tool(&self) -> bool {
        true
    }

    fn has_built_in_teacher(&self) -> bool {
        true
    }
}

impl Task for Problem {
    fn id(&self) -> &str {
        &self.id
    }

    fn renamed(&self, id: String) -> Arc<dyn Task> {
        Arc::new(Self { id, ..self.clone() })
    }

    fn to_json(&self) -> Value {
        Problem::to_json(self)
    }

    fn prompt(&self, settings: TaskSettings) -> Vec<Message> {
        vec![Message::User(settings.harness.request(&self.puzzle))]
    }

    fn environment<'a>(&self, resources: EnvResources<'a>) -> Result<Box<dyn EnvBuilder + 'a>> {
        Ok(Box::new(PuzzleEnvBuilder {
            problem: self.clone(),
            harness: resources.settings.harness.clone(),
            sandbox: resources.sandbox.context("a puzzle needs a sandbox")?,
        }))
    }

    fn overlap_key(&self) -> Option<String> {
        None
    }

    fn fingerprint_parts(&self) -> Vec<String> {
        vec![self.to_json().to_string()]
    }

    fn title(&self) -> String {
        "a puzzle".to_owned()
    }

    fn field_names(&self) -> Vec<String> {
        ["id", "train", "test", "attempt"].map(str::to_owned).into()
    }

    fn template_fields(&self, settings: TaskSettings) -> Vec<(String, String)> {
        vec![("grids".to_owned(), settings.harness.grids(&self.puzzle))]
    }

    fn for_tools(&self) -> Value {
        let test: Vec<Value> =
            self.puzzle.test_inputs.iter().map(|input| json!({"input": input})).collect();
        json!({"train": self.puzzle.train, "test": test})
    }

    fn augmented(&self, seed: u64) -> Option<Arc<dyn Task>> {
        let copy = Variation::default().copy(self, (seed % SYMMETRIES) as usize, seed);
        Some(Arc::new(Self { id: self.id.clone(), ..copy }))
    }

    fn puzzle(&self) -> Option<&Problem> {
        Some(self)
    }
}
