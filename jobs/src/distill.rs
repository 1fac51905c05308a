use anyhow::{Result, ensure};
use arc_datasets::{Distillation, SearchTeacher, Yield};
use arc_files::bad_input;

use crate::config::TeacherApi;
use crate::job::Job;

impl Job {
    /// Collects the teacher's verified traces. Running it again plays only the tasks without one.
    pub fn distill(&self) -> Result<Yield> {
        if self.config.teacher.api != TeacherApi::Search {
            return Err(bad_input(
                "`distill` cannot call a model's server: `teacher.api` must be \"search\"",
                "list a model's traces in `sft.data`, in any known format",
            ));
        }
        let out = self.config.distill_out();
        if out.extension().is_none_or(|ending| ending != "jsonl") {
            let hint = "`arc-train traces import` converts it afterwards";
            return Err(bad_input(
                "`distill.out` must end in .jsonl, as it grows line by line",
                hint,
            ));
        }
        let tasks = self.training_tasks("distill.tasks", &self.config.distill.tasks)?;
        let _lock = self.lock("distilling")?;
        let sandbox = self.start_sandbox()?;
        let distillation = Distillation {
            environment: self.environment(&sandbox),
            teacher: &SearchTeacher,
            teacher_name: SearchTeacher::NAME,
            seed: self.config.run.seed,
        };
        self.progress.begin("distill", 0, tasks.len() as u64);
        let tally = distillation.run(&tasks, &out, |tally| {
            self.progress
                .advance(tally.total() as u64, format!("{} solved", tally.earlier + tally.solved));
        })?;
        self.progress.end();

        let Yield { earlier, solved, unsolved, out_of_tokens, failed } = tally;
        self.progress.note(format!(
            "{}: {solved} new search-made traces and {earlier} earlier ones; {unsolved} tasks \
             unsolved, {out_of_tokens} out of tokens, {failed} lost to failures",
            out.display()
        ));
        let hint = match unsolved {
            0 => "raise `episode.max_tokens`",
            _ => "the search knows only the operations of `puzzles generate`",
        };
        ensure!(earlier + solved > 0, "the teacher solved no task\nhint: {hint}");
        Ok(tally)
    }
}
