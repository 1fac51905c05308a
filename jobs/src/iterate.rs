//! Expert iteration. In each round the student plays `distill.tasks`, and is then trained on all the
//! verified solutions so far. Each round is a run of its own, so it can be resumed and evaluated like
//! any other run.

use anyhow::{Context, Result};
use arc_model::LoraSettings;
use arc_settings::Config;

use crate::job::Job;

/// The config of each round. A round is `distill` with its `sft.start_from` as the teacher, and then `sft`.
pub fn rounds(job: &Job) -> Result<Vec<Config>> {
    let config = &job.config;
    let run = job.run_folder();

    // The folder of the adapter that plays the next round. `None` stands for the base model.
    let start_from = &config.iterate.start_from;
    let mut student = run.find_adapter(start_from).context("`iterate.start_from`")?;
    run.check_finished(start_from)?;
    let lora = match &student {
        Some(folder) => LoraSettings::of_adapter(folder)?,
        None => config.lora.size(),
    };

    // The cold start's traces stay, so that what the student cannot do yet is not forgotten.
    let has_cold_start = !config.sft.data.is_empty() || config.distill_out().exists();
    let mut traces = if has_cold_start { config.sft_data() } else { Vec::new() };

    let mut rounds = Vec::new();
    for number in 1..=config.iterate.rounds {
        let mut round = config.clone();
        round.run.dir.push(format!("round-{number}"));
        round.run.seed = config.run.seed.wrapping_add(number);
        round.lora.set_size(lora);
        round.distill.out = None;

        traces.push(round.distill_out().into());
        round.sft.data.clone_from(&traces);
        round.sft.start_from = match &student {
            Some(folder) => folder.display().to_string(),
            None => "base".to_owned(),
        };

        student = Some(round.run.dir.join("sft/adapter"));
        rounds.push(round);
    }
    Ok(rounds)
}
