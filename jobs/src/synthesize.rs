use std::path::Path;

use anyhow::{Result, ensure};
use arc_datasets::{CONCEPTS, Synthesis, Verdicts};
use arc_files::{bad_input, read_text};

use crate::faculty::account;
use crate::job::Job;

impl Job {
    /// Has models turn `count` ideas into puzzle programs in `out`. `concepts` is a file with one
    /// on each line. Running it again works only on the ideas that have no verdict.
    pub fn synthesize(
        &self,
        count: usize,
        concepts: Option<&Path>,
        out: &Path,
    ) -> Result<Verdicts> {
        let text = concepts.map_or(Ok(CONCEPTS.to_owned()), read_text)?;
        let concepts: Vec<&str> = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .collect();
        if concepts.is_empty() {
            return Err(bad_input("the file of concepts has none", "write one on each line"));
        }
        let busy = || {
            bad_input(
                format!("another process is synthesising in {}", out.display()),
                "wait for it",
            )
        };
        let config = &self.config;
        let programmer = self.hire(("teacher", &config.teacher), out, &|_| true)?;
        let _lock = self.try_lock(out, "synthesising")?.ok_or_else(busy)?;
        let second = config
            .proposer
            .as_ref()
            .map(|own| self.hire(("proposer", own), out, &|_| true))
            .transpose()?;
        let (proposer, settings) =
            second.as_ref().zip(config.proposer.as_ref()).unwrap_or((&programmer, &config.teacher));
        let sandbox = self.start_sandbox()?;
        let synthesis = Synthesis {
            environment: self.environment(&sandbox),
            proposer: (&settings.model, &|seed| proposer.player(seed)),
            programmer: (&config.teacher.model, &|seed| programmer.player(seed)),
            concurrency: config.teacher.concurrency,
            concepts: &concepts,
            seed: config.run.seed,
        };

        let kept = |verdicts: &Verdicts| verdicts.get("kept").copied().unwrap_or(0);
        self.progress.begin("synthesize", 0, count as u64);
        let verdicts = synthesis.run(count, out, |verdicts, failure| {
            if let Some(error) = failure {
                self.progress.warn(format!("an idea is left out: {error:#}"));
            }
            self.progress.advance(
                verdicts.values().sum::<usize>() as u64,
                format!("{} kept", kept(verdicts)),
            );
        });
        self.progress.end();
        self.progress.note(account(&programmer, &config.teacher));
        second.iter().for_each(|proposer| self.progress.note(account(proposer, settings)));
        let verdicts = verdicts?;
        let counts: Vec<String> =
            verdicts.iter().map(|(verdict, count)| format!("{count} {verdict}")).collect();
        self.progress.note(format!("{}: {}", out.display(), counts.join(", ")));
        ensure!(kept(&verdicts) > 0, "no program was kept\nhint: provenance.jsonl there says why");
        Ok(verdicts)
    }
}
