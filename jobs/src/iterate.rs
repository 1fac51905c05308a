//! Expert iteration. In each round the student plays `distill.tasks`, and is then trained on all the
//! verified solutions so far. A round is a run of its own, so it resumes and is scored like any.

use anyhow::{Context, Result};
use arc_model::LoraSettings;

use arc_settings::Config;

use crate::job::Job;

/// The config of each round. A round is `distill` with its `sft.start_from` as the teacher, and then `sft`.
pub fn rounds(job: &Job) -> Result<Vec<Config>> {
    let config = &job.config;
    let run = job.run_folder();
    let first = &config.iterate.start_from;
    let mut student = run.find_adapter(first).context("`iterate.start_from`")?;
    run.check_finished(first)?;
    let lora = student.as_deref().map_or(Ok(config.lora.size()), LoraSettings::of_adapter)?;
    // The cold start's traces stay, so that what the student cannot do yet is not forgotten.
    let has_traces = !config.sft.data.is_empty() || config.distill_out().exists();
    let mut data = if has_traces { config.sft_data() } else { Vec::new() };
    let round = |number: u64| {
        let mut config = config.clone();
        config.run.dir.push(format!("round-{number}"));
        config.run.seed = config.run.seed.wrapping_add(number);
        config.lora.set_size(lora);
        config.distill.out = None;
        data.push(config.distill_out().into());
        config.sft.data.clone_from(&data);
        let own = student.replace(config.run.dir.join("sft/adapter"));
        config.sft.start_from = own.map_or("base".to_owned(), |path| path.display().to_string());
        config
    };
    Ok((1..=config.iterate.rounds).map(round).collect())
}
