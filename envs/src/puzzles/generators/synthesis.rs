//! Models write puzzle programs: one proposes an idea, and another implements and tests it.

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

/// The concepts that ideas are made from, unless the user has others: one a line.
pub const CONCEPTS: &str = include_str!("../../../prompts/concepts.txt");
const IDEA: &str = include_str!("../../../prompts/idea.md");
const IMPLEMENT: &str = include_str!("../../../prompts/implement.md");
const PROVENANCE: &str = "provenance.jsonl";
const FORMAT_VERSION: u64 = 1;
const CONCEPTS_EACH: usize = 2;
const IDEA_TOKENS: usize = 2048;
/// A program is accepted if it gives this many good puzzles, and so is likely to give more.
const TRIAL_PUZZLES: usize = 3;

/// A model, by its name and a way to start a conversation from a seed.
pub type Author<'a> = (&'a str, &'a (dyn Fn(u64) -> Box<dyn Agent + 'a> + Sync));

/// Writes programs into a folder, and can be resumed.
pub struct Synthesis<'a> {
    pub environment: PuzzleRunner<'a>,
    pub proposer: Author<'a>,
    pub programmer: Author<'a>,
    pub concurrency: usize,
    /// At least one.
    pub concepts: &'a [&'a str],
    /// Decides each idea's concepts, and is part of its name.
    pub seed: u64,
}

/// How many ideas have had each verdict: `kept`, or the reason why not.
pub type Verdicts = BTreeMap<String, usize>;

impl Synthesis<'_> {
    /// Sets aside the verdicts that a crash tore, as `run` would, and says so if there were any.
    pub fn repair(folder: &Path) -> Result<Option<String>> {
        Ok(JsonLog::open(&folder.join(PROVENANCE))?.warning())
    }

    /// Works on those of the first `count` ideas that `folder` has no verdict on.
    pub fn run(
        &self,
        count: usize,
        folder: &Path,
        mut report: impl FnMut(&Verdicts, Option<anyhow::Error>),
    ) -> Result<Verdicts> {
        let path = folder.join(PROVENANCE);
        let mut log = JsonLog::open(&path)?;
        let mut open: Vec<String> =
            (0..count).map(|n| format!("idea-{}-{n:05}", self.seed)).collect();
        let (mut verdicts, mut novelty, mut judged) =
            (Verdicts::new(), Novelty::default(), BTreeMap::new());
        for record in read_records(&path)? {
            let line =
                record.parse_strict().ok().filter(|line| line["format_version"] == FORMAT_VERSION);
            let fields =
                line.as_ref().and_then(|line| line["name"].as_str().zip(line["verdict"].as_str()));
            let hint = "remove that line, or upgrade if a newer arc-train wrote it";
            let (name, verdict) =
                fields.ok_or_else(|| bad_input(format!("{}: no verdict", record.place), hint))?;
            judged.insert(name.to_owned(), verdict.to_owned());
        }
        for verdict in open.iter().filter_map(|name| judged.get(name)) {
            *verdicts.entry(verdict.clone()).or_default() += 1;
        }
        open.retain(|name| !judged.contains_key(name));
        for (name, _) in judged.iter().filter(|(_, verdict)| *verdict == "kept") {
            // The user may have thrown it away.
            for program in
                Program::read_all(&folder.join(format!("{name}.py"))).into_iter().flatten()
            {
                self.is_new(&program, &mut novelty)?.ok();
            }
        }

        let mut store = |name: &str, (program, mut line): (Result<Program, Rejection>, Value)| {
            let program = match program {
                Ok(program) => self.is_new(&program, &mut novelty)?.map(|()| program),
                rejected => rejected,
            };
            if let Ok(program) = &program {
                write_file(&folder.join(format!("{name}.py")), &program.source)?;
            }
            let verdict = program.as_ref().map_or_else(|rejection| rejection.reason, |_| "kept");
            line["verdict"] = verdict.into();
            line["detail"] = program.err().map(|rejection| rejection.detail).into();
            log.append(&line).map(|()| verdict)
        };
        let work = |index: usize| self.work_on(&open[index]);
        in_parallel(open.len(), self.concurrency, work, |index, worked| {
            let (verdict, failure) = match worked {
                Ok(worked) => (store(&open[index], worked)?, None),
                Err(error) => ("lost to a failure", Some(error)),
            };
            *verdicts.entry(verdict.to_owned()).or_default() += 1;
            report(&verdicts, failure);
            Ok(())
        })?;
        Ok(verdicts)
    }

    /// The program or why there is none, and its provenance.
    fn work_on(&self, name: &str) -> Result<(Result<Program, Rejection>, Value)> {
        let seed = Fingerprint::default().add(name).number();
        let concepts = self.concepts.sample(&mut ChaCha8Rng::seed_from_u64(seed), CONCEPTS_EACH);
        let concepts: Vec<&str> = concepts.copied().collect();
        let request = IDEA.trim_end().replace("{concepts}", &concepts.join("; "));
        let asked = Segment::new(request, Vec::new(), self.environment.format)?;
        let idea = match self.proposer.1(seed).reply(&asked, IDEA_TOKENS)? {
            Reply::Written { turn, was_cut: false } => turn.content.trim().to_owned(),
            _ => String::new(),
        };
        let mut line = json!({
            "format_version": FORMAT_VERSION,
            "name": name,
            "concepts": concepts,
            "proposer": self.proposer.0,
            "idea": idea,
            "programmer": self.programmer.0,
        });
        if idea.is_empty() {
            let rejection = Rejection::new("no idea", "the proposer said nothing, or too much");
            return Ok((Err(rejection), line));
        }

        let request = IMPLEMENT.trim_end().replace("{idea}", &idea);
        let review = |answer: &str| {
            Ok(self.judge(name, answer)?.err().map(|r| format!("{} ({})", r.detail, r.reason)))
        };
        let (segment, ending) =
            self.environment.assign(self.programmer.1(seed), request, seed, &review)?;
        line["messages"] = to_record(&segment.conversation)["messages"].take();
        let answer = segment.conversation.answer().map_or("", |turn| &turn.content);
        let program = match self.judge(name, answer)? {
            Err(_) if answer.is_empty() && ending != Ending::Answered => {
                Err(Rejection::new("unfinished", "the programmer ran out of tokens or calls"))
            }
            judged => judged,
        };
        Ok((program, line))
    }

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

    /// Under one name all programs get one seed, so those that do the same give the same puzzle.
    fn is_new(&self, program: &Program, novelty: &mut Novelty) -> Result<Result<(), Rejection>> {
        let nameless = Program { name: String::new(), source: program.source.clone() };
        let Ok(mut task) = nameless.draw(self.environment.sandbox, 0, 0)? else {
            return Ok(Ok(()));
        };
        task.id.clone_from(&program.name);
        Ok(novelty.admit(task).map(drop))
    }
}
