//! Self-distillation: a checkpoint plays the tasks, and its own correct episodes become traces. This
//! is the sampling half of a round of expert iteration.
//!
//! A local teacher plays in the same way. Its job has the teacher as its model, and `base` as the
//! checkpoint.

use std::path::Path;

use anyhow::Result;
use arc_data::files::{Fingerprint, failure};
use arc_model::ADAPTER_WEIGHTS;
use arc_rollout::{EpisodeList, EpisodePool, EpisodeSpec, FailureShare};
use serde_json::json;

use super::collector::{CollectionGoal, TraceCollector, Yield};
use super::distiller::Distiller;
use crate::inference::{Inference, publish, read_adapter_file, start_student};

impl Distiller<'_> {
    pub(super) fn distill_checkpoint(&self, name: &str) -> Result<Yield> {
        let run = self.run;
        let adapter = run.find_adapter(name)?;
        let adapter = adapter.as_deref();
        if let Some(folder) = adapter {
            run.compare_prompts(folder, &run.open_adapter(folder)?, self.environments.preambles());
        }
        if self.job.config.eval.temperature == 0.0 && self.settings.attempts > 1 {
            let warning = "`eval.temperature` is 0, so each attempt at a task repeats the first";
            run.progress.warn(warning);
        }

        let (mut collector, _locks) = self.open_collector(self.checkpoint_goal(name, adapter)?)?;
        let earlier_traces = collector.tally().traces;
        let builders = self.environments.builders(&self.tasks)?;

        // The model is loaded only if an episode is missing.
        let mut student = None;
        for attempt in 0..self.settings.attempts {
            let specs = collector.open_episodes(attempt, &builders);
            if specs.is_empty() {
                continue;
            }
            let student = match &mut student {
                Some(student) => student,
                unstarted => unstarted.insert(start_student(self.job, adapter)?),
            };
            publish(&mut **student, run, adapter)?;
            self.play_round(&mut **student, &specs, attempt, &mut collector)?;
        }

        let tally = collector.tally();
        self.report(tally, earlier_traces, "traces", self.tasks.len());
        if tally.traces == 0 {
            let hint = "raise `distill.attempts`, or use easier tasks; its episodes are in the run's \
                distill/misses.jsonl";
            let player = if self.job.config.model_is_teacher { "the teacher" } else { name };
            return Err(failure(format!("{player} solved no task"), hint));
        }
        Ok(tally)
    }

    /// The goal for all tasks, with the checkpoint recorded as the teacher.
    fn checkpoint_goal(&self, name: &str, adapter: Option<&Path>) -> Result<CollectionGoal> {
        let weights =
            adapter.map(|folder| read_adapter_file(folder, ADAPTER_WEIGHTS)).transpose()?;
        let eval = &self.job.config.eval;
        let model = &self.job.model;
        let (weights, teacher) = if self.job.config.model_is_teacher {
            (model.stamp()?, model.settings.name.clone())
        } else {
            (Fingerprint::of(weights), format!("{} with {name}", model.name()))
        };
        let behaviour = json!([weights, eval.temperature, eval.truncation()]);

        let mut goal = self.goal(&self.tasks, self.settings.attempts, &behaviour);
        goal.metadata["teacher"] = teacher.into();
        // A checkpoint gives its forced answers itself.
        goal.forced_metadata.shift_remove("escalated_to");
        Ok(goal)
    }

    /// Plays and stores `specs`, which are the missing episodes with one attempt number.
    fn play_round(
        &self,
        student: &mut dyn Inference,
        specs: &[EpisodeSpec],
        attempt: u64,
        collector: &mut TraceCollector,
    ) -> Result<()> {
        let progress = self.run.progress;
        let format = &self.job.model.format;
        progress.begin(format!("distill, attempt {}", attempt + 1), 0, specs.len() as u64);

        let mut traces = collector.tally().traces;
        let mut done = 0;
        let list = EpisodeList::new(specs, |index, mut episode| {
            // Marks the turns that were sampled differently from how the chat format would write them.
            // A teacher's ids may mean nothing to the student.
            let own_episode = episode.iter_mut().filter(|_| !self.job.config.model_is_teacher);
            for segment in own_episode.flat_map(|episode| &mut episode.segments) {
                format.record_sampled_turns(&mut segment.conversation, &segment.tokens)?;
            }
            let is_trace = collector.add(specs[index].task.id(), attempt, episode)?;
            traces += usize::from(is_trace);
            done += 1;
            progress.advance(done, format!("{traces} traces"));
            Ok(())
        });

        let episodes = self.environments.episodes();
        let failures = FailureShare::new(specs.len());
        student.play(&EpisodePool::new(&list, episodes, failures, progress.warner()))?;
        progress.end();
        Ok(())
    }
}
