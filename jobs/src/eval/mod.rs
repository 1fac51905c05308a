//! Scores checkpoints by the official metric, and keeps every episode.

use std::io::Write;

use anyhow::Result;
use arc_files::{AtomicFile, Fingerprint, JsonLog};
use arc_puzzles::{Task, fingerprint};
use arc_rewards::{Grade, task_score};
use arc_rollout::{Ending, Environment, Game};
use serde::Serialize;

use crate::job::Job;
use crate::run::FORMAT_VERSION;
use crate::sampling::Student;

/// How one checkpoint did.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// Its name, as it was asked for.
    pub checkpoint: String,
    /// Over all the tasks.
    #[serde(flatten)]
    pub scores: Scores,
    /// Over each entry of `eval.tasks`.
    pub sets: Vec<SetScores>,
    format_version: u64,
}

/// The scores on one entry of `eval.tasks`.
#[derive(Clone, Debug, Serialize)]
pub struct SetScores {
    /// What the config calls it.
    pub label: String,
    /// Identifies its tasks.
    pub fingerprint: String,
    /// The scores.
    #[serde(flatten)]
    pub scores: Scores,
}

/// Means over tasks, and counts of episodes.
#[derive(Clone, Debug, Serialize)]
pub struct Scores {
    /// The official metric, from each task's first two episodes.
    pub score: f64,
    /// The mean reward of one episode.
    pub pass_at_1: f64,
    /// The tasks that were scored.
    pub tasks: usize,
    /// Those whose every test output was matched by an attempt.
    pub solved: usize,
    /// Episodes whose program fits the training pairs and is still wrong.
    pub fits_but_wrong: usize,
    /// Episodes that ran out of tokens.
    pub out_of_tokens: usize,
    /// Episodes whose prompt left no room for an answer. They score 0.
    pub prompt_too_long: usize,
    /// Episodes lost to a failure of ours. They are left out, as is a task that has no other.
    pub failed: usize,
}

/// One episode's result. `None` if we failed to play it.
type Attempt = Option<(Ending, Grade)>;

impl Job {
    /// Scores `base`, `sft`, `rl` or adapter folders, and hands on each result as it comes.
    /// With no names, it scores the base and each stage that has an adapter.
    pub fn eval(
        &self,
        names: &[String],
        mut take: impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<()> {
        let existing =
            ["base", "sft", "rl"].into_iter().filter(|name| self.find_adapter(name).is_ok());
        let names: Vec<String> =
            if names.is_empty() { existing.map(Into::into).collect() } else { names.into() };
        let folders =
            names.iter().map(|name| self.find_adapter(name)).collect::<Result<Vec<_>>>()?;
        let sources = self.config.eval.tasks.iter();
        let sets = sources.map(|source| source.load(&self.catalog)).collect::<Result<Vec<_>>>()?;
        if names.iter().any(|name| name == "sft" || name == "rl") {
            self.check_model()?;
        }
        self.episodes_at_once()?;
        let mut log = JsonLog::open(&self.config.run.dir.join("eval/metrics.jsonl"))?;
        let sandbox = self.start_sandbox()?;
        let decoder = self.load_decoder()?;

        for (name, folder) in names.into_iter().zip(folders) {
            let adapter = folder.map(|folder| self.load_adapter(&folder, &decoder)).transpose()?;
            let temperature = self.config.eval.temperature;
            let student = Student { decoder: &decoder, adapter: adapter.as_ref(), temperature };
            let attempts = self.attempt(&name, self.environment(&sandbox), student, &sets)?;
            let evaluation = self.summarise(name, &sets, &attempts);
            log.append(&evaluation)?;
            take(evaluation)?;
        }
        Ok(())
    }

    /// Plays each task `eval.samples` times. Every checkpoint gets the same seeds.
    fn attempt(
        &self,
        name: &str,
        environment: Environment,
        student: Student,
        sets: &[Vec<Task>],
    ) -> Result<Vec<Attempt>> {
        let (seed, samples) = (self.config.run.seed, self.config.eval.samples);
        let games_of =
            |task| (0..samples as u64).map(move |sample| Game::new(task, &[seed, sample]));
        let games: Vec<Game> = sets.iter().flatten().flat_map(games_of).collect();
        let path = self.config.run.dir.join(format!("eval/{}/episodes.jsonl", folder_name(name)));
        let mut file = AtomicFile::create(&path)?;

        let mut attempts = vec![None; games.len()];
        let (mut done, mut reward) = (0, 0.0);
        self.progress.begin(format!("eval {name}"), 0, games.len() as u64);
        self.play(environment, student, &games, |index, episode| {
            if let Some(episode) = episode {
                let mut record = episode.to_record();
                record["sample"] = (index % samples).into();
                writeln!(file, "{record}")?;
                reward += episode.grade.reward;
                attempts[index] = Some((episode.ending, episode.grade));
            }
            done += 1;
            self.progress.advance(done, format!("reward {:.2}", reward / done as f64));
            Ok(())
        })?;
        self.progress.end();
        file.commit()?;
        Ok(attempts)
    }

    fn summarise(
        &self,
        checkpoint: String,
        sets: &[Vec<Task>],
        attempts: &[Attempt],
    ) -> Evaluation {
        let results: Vec<_> =
            sets.iter().flatten().zip(attempts.chunks(self.config.eval.samples)).collect();
        let mut rest = results.as_slice();
        let mut each = Vec::new();
        for (source, tasks) in self.config.eval.tasks.iter().zip(sets) {
            let own;
            (own, rest) = rest.split_at(tasks.len());
            let (label, fingerprint) = (source.label().to_owned(), fingerprint(tasks));
            each.push(SetScores { label, fingerprint, scores: Scores::of(own) });
        }
        Evaluation {
            checkpoint,
            scores: Scores::of(&results),
            sets: each,
            format_version: FORMAT_VERSION,
        }
    }
}

impl Scores {
    fn of(results: &[(&Task, &[Attempt])]) -> Self {
        let (mut official, mut rewards) = (Vec::new(), Vec::new());
        for (task, attempts) in results {
            let grades: Vec<&Grade> = attempts.iter().flatten().map(|(_, grade)| grade).collect();
            if !grades.is_empty() {
                let predictions: Vec<_> =
                    grades.iter().map(|grade| &grade.predictions[..]).collect();
                official.push(task_score(&task.answers, &predictions));
                rewards.push(mean(&grades.iter().map(|grade| grade.reward).collect::<Vec<_>>()));
            }
        }
        let all = || results.iter().flat_map(|(_, attempts)| *attempts);
        let ended = |how| all().flatten().filter(|(ending, _)| *ending == how).count();
        Self {
            score: mean(&official),
            pass_at_1: mean(&rewards),
            tasks: official.len(),
            solved: official.iter().filter(|score| **score == 1.0).count(),
            fits_but_wrong: all()
                .flatten()
                .filter(|(_, grade)| grade.train_fit && !grade.is_solved())
                .count(),
            out_of_tokens: ended(Ending::OutOfTokens),
            prompt_too_long: ended(Ending::PromptTooLong),
            failed: all().filter(|attempt| attempt.is_none()).count(),
        }
    }
}

fn mean(values: &[f64]) -> f64 {
    if values.is_empty() { 0.0 } else { values.iter().sum::<f64>() / values.len() as f64 }
}

/// A path becomes its last part and a digest, as the stages number their checkpoints alike.
fn folder_name(checkpoint: &str) -> String {
    if matches!(checkpoint, "base" | "sft" | "rl") {
        return checkpoint.to_owned();
    }
    let last = checkpoint.rsplit('/').find(|part| !matches!(*part, "" | "." | ".." | "adapter"));
    format!("{}-{:.8}", last.unwrap_or("adapter"), Fingerprint::of([checkpoint]))
}

#[cfg(test)]
mod tests {
    use arc_puzzles::{Grid, Puzzle, Task};
    use arc_rewards::Grade;
    use arc_rollout::Ending;

    use super::Scores;

    #[test]
    fn our_failures_are_left_out_and_the_models_count_as_zero() {
        let cell = |colour| Grid::from_fn(1, 1, |_, _| colour);
        let puzzle = Puzzle { train: Vec::new(), test_inputs: vec![cell(0); 2] };
        let task = Task { id: "t".into(), puzzle, answers: vec![cell(1), cell(2)] };
        let half_right = |a, b| {
            let predictions = vec![Some(cell(a)), Some(cell(b))];
            Some((
                Ending::Answered,
                Grade { reward: 0.5, train_fit: true, error: None, predictions },
            ))
        };
        let cut = Some((Ending::OutOfTokens, Grade::without_program(&task, "cut")));
        let attempts = [
            [half_right(1, 0), half_right(0, 2)],
            [cut, None],
            [None, half_right(1, 1)],
            [None, None],
        ];
        let scores = Scores::of(&attempts.each_ref().map(|attempts| (&task, &attempts[..])));
        assert_eq!((scores.score, scores.pass_at_1), (1.5 / 3.0, 1.0 / 3.0));
        assert_eq!((scores.tasks, scores.solved, scores.failed), (3, 1, 4));
        assert_eq!((scores.fits_but_wrong, scores.out_of_tokens), (3, 1));
    }
}
