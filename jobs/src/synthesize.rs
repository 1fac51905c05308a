//! Has language models invent new puzzles. A proposer describes an idea, and a programmer writes a
//! program that generates puzzles from the idea.

use std::path::Path;

use anyhow::{Result, ensure};
use arc_data::files::{bad_input, failure, read_text};
use arc_envs::puzzles::generators::{CONCEPTS, Synthesis, Verdicts};
use arc_runfolder::Progress;

use crate::environments::{puzzle_runner, start_sandbox};
use crate::job::Job;
use crate::teachers::{Teachers, usage_note};

/// Has models turn `count` ideas into puzzle programs in the folder `out`. `concepts` is a file with
/// one concept on each line. Running it again works only on the ideas that have no verdict.
pub fn synthesize(
    job: &Job,
    count: usize,
    concepts: Option<&Path>,
    out: &Path,
) -> Result<Verdicts> {
    let run = job.run_folder();
    let text = concepts.map_or(Ok(CONCEPTS.to_owned()), read_text)?;
    let concepts = parse_concepts(&text)?;

    let teachers = Teachers::of(job);
    let teacher_settings = &job.config.teacher;
    let connect = |section| teachers.client(section, out, &|_| true);
    let programmer = connect(("teacher", teacher_settings))?;

    let Some(_lock) = run.try_lock(out, "synthesising")? else {
        let message = format!("another process is synthesising in {}", out.display());
        return Err(bad_input(message, "wait for it"));
    };
    if let Some(warning) = Synthesis::repair(out)? {
        run.progress.warn(warning);
    }

    // Without a `[proposer]` section, the teacher has both roles.
    let separate_proposer = match teachers.proposer() {
        Some(settings) => Some(connect(("proposer", settings))?),
        None => None,
    };
    let proposer = separate_proposer.as_ref().unwrap_or(&programmer);
    let sandbox = start_sandbox(job, &[])?;
    let synthesis = Synthesis {
        environment: puzzle_runner(job, &sandbox),
        proposer: (&proposer.settings.model, &|seed| proposer.player(seed)),
        programmer: (&teacher_settings.model, &|seed| programmer.player(seed)),
        concurrency: teacher_settings.concurrency,
        concepts: &concepts,
        seed: run.seed(),
    };

    // The cost is reported even if the synthesis has failed.
    let result = run_with_progress(&synthesis, count, out, run.progress);
    run.progress.note(usage_note(&programmer));
    if let Some(proposer) = &separate_proposer {
        run.progress.note(usage_note(proposer));
    }
    let verdicts = result?;

    let counts: Vec<String> =
        verdicts.iter().map(|(verdict, count)| format!("{count} {verdict}")).collect();
    run.progress.note(format!("{}: {}", out.display(), counts.join(", ")));
    ensure!(kept(&verdicts) > 0, failure("no program was kept", "provenance.jsonl there says why"));
    Ok(verdicts)
}

/// The lines that are neither blank nor comments.
fn parse_concepts(text: &str) -> Result<Vec<&str>> {
    let is_concept = |line: &&str| !line.is_empty() && !line.starts_with('#');
    let concepts: Vec<&str> = text.lines().map(str::trim).filter(is_concept).collect();
    if concepts.is_empty() {
        return Err(bad_input("the file of concepts has none", "write one concept on each line"));
    }
    Ok(concepts)
}

fn run_with_progress(
    synthesis: &Synthesis,
    count: usize,
    out: &Path,
    progress: &Progress,
) -> Result<Verdicts> {
    progress.begin("synthesize", 0, count as u64);
    let result = synthesis.run(count, out, |verdicts, error| {
        if let Some(error) = error {
            progress.warn(format!("an idea is left out: {error:#}"));
        }
        let judged: usize = verdicts.values().sum();
        progress.advance(judged as u64, format!("{} kept", kept(verdicts)));
    });
    progress.end();
    result
}

/// The number of programs that have passed all checks.
fn kept(verdicts: &Verdicts) -> usize {
    verdicts.get("kept").copied().unwrap_or(0)
}
