//! Has language models write programs that generate puzzles.
//!
//! For each idea, the proposer combines two random concepts, and the programmer implements and tests
//! the idea. A program is kept if it gives good puzzles that no kept program gives. Every verdict is
//! appended to `provenance.jsonl`, from which an interrupted run resumes.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{Fingerprint, JsonLog, bad_input, read_records, write_file};
use arc_data::traces::{Rejection, to_record};
use arc_rewards::extract_program;
use arc_rollout::{Agent, Ending, Reply, Segment, in_parallel};
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::puzzles::PuzzleRunner;
use crate::puzzles::generators::programs::{Novelty, Program};

/// The concepts that ideas are made from, one on each line, unless the user gives others.
pub const CONCEPTS: &str = include_str!("../../../prompts/concepts.txt");
const IDEA_PROMPT: &str = include_str!("../../../prompts/idea.md");
const IMPLEMENT_PROMPT: &str = include_str!("../../../prompts/implement.md");
const PROVENANCE_FILE: &str = "provenance.jsonl";
const FORMAT_VERSION: u64 = 1;
const CONCEPTS_PER_IDEA: usize = 2;
const MAX_IDEA_TOKENS: usize = 2048;
/// A program is accepted if it gives this many good puzzles, and so is likely to give more.
const TRIAL_PUZZLES: usize = 3;
/// The verdict on a program that is written into the folder.
const KEPT: &str = "kept";

/// A model's name, and a function that starts a conversation with the model from a seed.
pub type Author<'a> = (&'a str, &'a (dyn Fn(u64) -> Box<dyn Agent + 'a> + Sync));

/// Writes programs into a folder, and can be resumed.
pub struct Synthesis<'a> {
    /// Gives the programmer its budget and its sandbox.
    pub environment: PuzzleRunner<'a>,
    pub proposer: Author<'a>,
    pub programmer: Author<'a>,
    /// How many ideas are worked on at once.
    pub concurrency: usize,
    /// Must not be empty.
    pub concepts: &'a [&'a str],
    /// Decides each idea's concepts, and is part of each idea's name.
    pub seed: u64,
}

/// How many ideas have had each verdict. A verdict is `kept`, or the reason for a rejection.
pub type Verdicts = BTreeMap<String, usize>;

/// The result of working on one idea, before its program is compared with the kept programs.
struct Candidate {
    program: Result<Program, Rejection>,
    /// The idea's line in the provenance file, still without its verdict.
    provenance: Value,
}

impl Synthesis<'_> {
    /// Sets aside any line of the provenance file that a crash left incomplete, as [`Self::run`] would.
    /// Returns a warning if there was such a line.
    pub fn repair(folder: &Path) -> Result<Option<String>> {
        Ok(JsonLog::open(&folder.join(PROVENANCE_FILE))?.warning())
    }

    /// Works on each of the first `count` ideas that `folder` has no verdict on. After each idea,
    /// `report` is given the verdicts so far, and the error if the work on the idea failed.
    pub fn run(
        &self,
        count: usize,
        folder: &Path,
        mut report: impl FnMut(&Verdicts, Option<anyhow::Error>),
    ) -> Result<Verdicts> {
        let provenance_path = folder.join(PROVENANCE_FILE);
        let mut log = JsonLog::open(&provenance_path)?;
        let stored_verdicts = read_verdicts(&provenance_path)?;
        let mut novelty = self.novelty_of_kept_programs(folder, &stored_verdicts)?;

        let mut verdicts = Verdicts::new();
        let mut open_ideas = Vec::new();
        for number in 0..count {
            let name = format!("idea-{}-{number:05}", self.seed);
            match stored_verdicts.get(&name) {
                Some(verdict) => *verdicts.entry(verdict.clone()).or_default() += 1,
                None => open_ideas.push(name),
            }
        }

        let work = |index: usize| self.work_on(&open_ideas[index]);
        in_parallel(open_ideas.len(), self.concurrency, work, |index, result| {
            let (verdict, failure) = match result {
                Ok(candidate) => {
                    let program_path = folder.join(format!("{}.py", open_ideas[index]));
                    (self.store(candidate, &program_path, &mut log, &mut novelty)?, None)
                }
                Err(error) => ("lost to a failure", Some(error)),
            };
            *verdicts.entry(verdict.to_owned()).or_default() += 1;
            report(&verdicts, failure);
            Ok(())
        })?;
        Ok(verdicts)
    }

    /// A [`Novelty`] that knows the programs which earlier runs have kept.
    fn novelty_of_kept_programs(
        &self,
        folder: &Path,
        stored_verdicts: &BTreeMap<String, String>,
    ) -> Result<Novelty> {
        let mut novelty = Novelty::default();
        for (name, verdict) in stored_verdicts {
            if verdict != KEPT {
                continue;
            }
            // The user may have deleted the program's file.
            let programs = Program::read_all(&folder.join(format!("{name}.py")));
            for program in programs.unwrap_or_default() {
                // A program that has been kept stays, even if it repeats another.
                let _ = self.admit(&program, &mut novelty)?;
            }
        }
        Ok(novelty)
    }

    /// Writes the candidate's program if it is new, logs the verdict, and returns the verdict.
    fn store(
        &self,
        candidate: Candidate,
        program_path: &Path,
        log: &mut JsonLog,
        novelty: &mut Novelty,
    ) -> Result<&'static str> {
        let Candidate { program, mut provenance } = candidate;
        let admitted = match program {
            Ok(program) => self.admit(&program, novelty)?.map(|()| program),
            Err(rejection) => Err(rejection),
        };

        let (verdict, detail) = match admitted {
            Ok(program) => {
                write_file(program_path, &program.source)?;
                (KEPT, None)
            }
            Err(rejection) => (rejection.reason, Some(rejection.detail)),
        };
        provenance["verdict"] = verdict.into();
        provenance["detail"] = detail.into();
        log.append(&provenance)?;
        Ok(verdict)
    }

    /// Has the idea called `name` proposed and implemented.
    fn work_on(&self, name: &str) -> Result<Candidate> {
        let seed = Fingerprint::default().add(name).number();
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let concepts: Vec<&str> =
            self.concepts.sample(&mut random, CONCEPTS_PER_IDEA).copied().collect();
        let idea = self.propose(&concepts, seed)?;

        let (proposer_name, _) = self.proposer;
        let (programmer_name, start_programmer) = self.programmer;
        let mut provenance = json!({
            "format_version": FORMAT_VERSION,
            "name": name,
            "concepts": concepts,
            "proposer": proposer_name,
            "idea": idea,
            "programmer": programmer_name,
        });
        if idea.is_empty() {
            let rejection = Rejection::new("no idea", "the proposer said nothing, or too much");
            return Ok(Candidate { program: Err(rejection), provenance });
        }

        let request = IMPLEMENT_PROMPT.trim_end().replace("{idea}", &idea);
        let review = |answer: &str| {
            let rejection = self.judge(name, answer)?.err();
            Ok(rejection.map(|rejection| format!("{} ({})", rejection.detail, rejection.reason)))
        };
        let (segment, ending) =
            self.environment.assign(start_programmer(seed), request, seed, &review)?;
        provenance["messages"] = to_record(&segment.conversation)["messages"].take();

        let answer = segment.conversation.answer().map_or("", |turn| &turn.content);
        let program = match self.judge(name, answer)? {
            Err(_) if answer.is_empty() && ending != Ending::Answered => {
                Err(Rejection::new("unfinished", "the programmer ran out of tokens or calls"))
            }
            judged => judged,
        };
        Ok(Candidate { program, provenance })
    }

    /// Asks the proposer for an idea that uses `concepts`. The idea is empty if the reply was cut off.
    fn propose(&self, concepts: &[&str], seed: u64) -> Result<String> {
        let request = IDEA_PROMPT.trim_end().replace("{concepts}", &concepts.join("; "));
        let prompt = Segment::new(request, Vec::new(), self.environment.format)?;

        let (_, start_proposer) = self.proposer;
        match start_proposer(seed).reply(&prompt, MAX_IDEA_TOKENS)? {
            Reply::Written { turn, was_cut: false } => Ok(turn.content.trim().to_owned()),
            _ => Ok(String::new()),
        }
    }

    /// Takes the program out of `answer`, and checks that its first puzzles are valid and differ from
    /// each other. The outer error is a failure of the sandbox.
    fn judge(&self, name: &str, answer: &str) -> Result<Result<Program, Rejection>> {
        let Some(source) = extract_program(answer) else {
            return Ok(Err(Rejection::new("invalid", "no code block defines `transform`")));
        };
        let program = Program { name: name.to_owned(), source };

        let mut novelty = Novelty::default();
        for number in 0..TRIAL_PUZZLES {
            let drawn = program.draw(self.environment.sandbox, 0, number)?;
            if let Err(rejection) = drawn.and_then(|task| novelty.admit(task)) {
                return Ok(Err(rejection));
            }
        }
        Ok(Ok(program))
    }

    /// Adds `program` to `novelty`, or rejects it if an earlier program does the same.
    fn admit(&self, program: &Program, novelty: &mut Novelty) -> Result<Result<(), Rejection>> {
        // A program's seed depends on its name. Without names, all programs get the same seed, and so
        // programs that do the same give the same puzzle.
        let nameless = Program { name: String::new(), source: program.source.clone() };
        let Ok(mut task) = nameless.draw(self.environment.sandbox, 0, 0)? else {
            return Ok(Ok(()));
        };
        task.id.clone_from(&program.name);
        Ok(novelty.admit(task).map(drop))
    }
}

/// The verdict on each idea in a provenance file, by the idea's name.
fn read_verdicts(path: &Path) -> Result<BTreeMap<String, String>> {
    let mut verdicts = BTreeMap::new();
    for record in read_records(path)? {
        let line = record.parse_strict().unwrap_or_default();
        if line["format_version"] == FORMAT_VERSION
            && let Some(name) = line["name"].as_str()
            && let Some(verdict) = line["verdict"].as_str()
        {
            verdicts.insert(name.to_owned(), verdict.to_owned());
        } else {
            let hint = "remove that line, or upgrade if a newer arc-train wrote it";
            return Err(bad_input(format!("{}: no verdict", record.place), hint));
        }
    }
    Ok(verdicts)
}
