use crate::environments::{puzzle_runner, start_sandbox};
use arc_data::files::failure;
use std::path::Path;

use anyhow::{Result, ensure};
use arc_data::files::{bad_input, read_text};
use arc_envs::puzzles::generators::{CONCEPTS, Synthesis, Verdicts};

use crate::job::Job;
use crate::teachers::Teachers;
use crate::teachers::usage_note;

/// Has models turn `count` ideas into puzzle programs in the folder `out`. `concepts` is a file with
/// one concept on each line. Running it again works only on the ideas that have no verdict.
pub fn synthesize(
    job: &Job,
    count: usize,
    concepts: Option<&Path>,
    out: &Path,
) -> Result<Verdicts> {
    let run = job.run_folder();
    let teachers = Teachers::of(job);
    let text = concepts.map_or(Ok(CONCEPTS.to_owned()), read_text)?;
    let is_concept = |line: &&str| !line.is_empty() && !line.starts_with('#');
    let concepts: Vec<&str> = text.lines().map(str::trim).filter(is_concept).collect();
    if concepts.is_empty() {
        return Err(bad_input("the file of concepts has none", "write one on each line"));
    }
    let busy = format!("another process is synthesising in {}", out.display());
    let ((teacher, _), own) = (teachers.settings(), teachers.proposer());
    let client = |section| teachers.client(section, out, &|_| true);
    let programmer = client(("teacher", teacher))?;
    let _lock = run.try_lock(out, "synthesising")?.ok_or_else(|| bad_input(busy, "wait for it"))?;
    Synthesis::repair(out)?.into_iter().for_each(|text| run.progress.warn(text));
    let second = own.map(|own| client(("proposer", own))).transpose()?;
    let proposer = second.as_ref().unwrap_or(&programmer);
    let sandbox = start_sandbox(job, &[])?;
    let synthesis = Synthesis {
        environment: puzzle_runner(job, &sandbox),
        proposer: (&proposer.settings.model, &|seed| proposer.player(seed)),
        programmer: (&teacher.model, &|seed| programmer.player(seed)),
        concurrency: teacher.concurrency,
        concepts: &concepts,
        seed: run.seed(),
    };

    let kept = |verdicts: &Verdicts| verdicts.get("kept").copied().unwrap_or(0);
    run.progress.begin("synthesize", 0, count as u64);
    let verdicts = synthesis.run(count, out, |verdicts, failure| {
        if let Some(error) = failure {
            run.progress.warn(format!("an idea is left out: {error:#}"));
        }
        run.progress
            .advance(verdicts.values().sum::<usize>() as u64, format!("{} kept", kept(verdicts)));
    });
    run.progress.end();
    run.progress.note(usage_note(&programmer));
    second.iter().for_each(|proposer| run.progress.note(usage_note(proposer)));
    let verdicts = verdicts?;
    let counts: Vec<String> =
        verdicts.iter().map(|(verdict, count)| format!("{count} {verdict}")).collect();
    run.progress.note(format!("{}: {}", out.display(), counts.join(", ")));
    ensure!(kept(&verdicts) > 0, failure("no program was kept", "provenance.jsonl there says why"));
    Ok(verdicts)
}
