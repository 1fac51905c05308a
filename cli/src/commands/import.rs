use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::Catalog;
use arc_data::traces::TraceWriter;
use arc_jobs::curation::Verifier;
use arc_sandbox::Sandbox;
use arc_settings::Config;
use clap::Args;
use serde_json::json;

use super::audit;
use super::options::{Force, OptionalConfig};
use super::reading::Reading;
use crate::python::host;
use crate::table::facts;
use crate::terminal;

#[derive(Args)]
pub(super) struct Import {
    /// The file to write: .jsonl or .parquet
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    reading: Reading,
    /// Grade each final program again on these tasks, and keep the solved traces (repeatable)
    #[arg(long)]
    tasks: Vec<String>,
    /// The student, whose tokens are counted: a hub id or a folder [default: the config's]
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    config: OptionalConfig,
    /// Print the audit as JSON
    #[arg(long)]
    json: bool,
}

impl Import {
    pub(super) fn run(&self) -> Result<()> {
        let tasks = self.tasks.iter().flat_map(|source| Catalog::paths(source));
        let inputs: Vec<PathBuf> = tasks.chain(self.reading.files.clone()).collect();
        self.force.write("traces import", &self.out, &inputs, || self.write())
    }

    fn write(&self) -> Result<()> {
        let config = self.config.load()?;
        let model = self.model.as_ref().or(config.as_ref().map(|config| &config.model.name));
        let own = config.as_ref().filter(|_| self.model.is_none());
        let family = own.and_then(|config| config.model.chat_format);
        let format = model.map(|model| self.reading.format(model, family)).transpose()?;
        let sandbox =
            (!self.tasks.is_empty()).then(|| self.start_sandbox(config.as_ref())).transpose()?;
        let mut curator = self.reading.curator()?;
        if curator.filters.max_tokens.is_some() && format.is_none() {
            return Err(bad_input("--max-tokens needs a tokenizer", "add --model or --config"));
        }
        curator.format = format.as_ref();
        curator.verifier = sandbox.as_ref().map(|sandbox| self.verifier(sandbox)).transpose()?;

        let mut writer = TraceWriter::create(&self.out)?;
        let audit = self.reading.run(&curator, |_, kept| writer.write(&kept.conversation))?;
        audit.require_some()?;
        writer.finish()?;

        let warnings = audit.warnings_under(config.as_ref().map(Config::harness_record).as_ref());
        warnings.iter().for_each(|text| terminal::warn(text));
        if self.json {
            let mut report = json!(audit);
            report["warnings"] = warnings.into();
            return terminal::print_json(&report);
        }
        terminal::print(&facts(&audit::describe(&audit)))
    }

    fn start_sandbox(&self, config: Option<&Config>) -> Result<Sandbox> {
        let answers = self.tasks.iter().flat_map(|source| Catalog::paths(source));
        let hidden: Vec<PathBuf> = answers.chain(self.reading.files.clone()).collect();
        host::sandbox(config, &hidden)
    }

    fn verifier<'a>(&self, sandbox: &'a Sandbox) -> Result<Verifier<'a>> {
        let catalog = host::catalog()?;
        let sets =
            self.tasks.iter().map(|source| catalog.tasks(source)).collect::<Result<Vec<_>>>()?;
        let tasks = sets.into_iter().flatten().map(|task| (task.id.clone(), task)).collect();
        Ok(Verifier { tasks, sandbox })
    }
}
