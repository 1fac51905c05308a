//! `arc-train traces import`

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::Catalog;
use arc_data::traces::TraceWriter;
use arc_jobs::curation::Verifier;
use arc_masking::ChatFormat;
use arc_sandbox::Sandbox;
use arc_settings::Config;
use clap::Args;
use serde_json::json;

use super::audit;
use super::config_args::OptionalConfig;
use super::output_file::Overwrite;
use super::trace_input::TraceInput;
use crate::python::host;
use crate::terminal;

#[derive(Args)]
pub(super) struct ImportArgs {
    /// The .jsonl or .parquet file to write the traces to
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    input: TraceInput,
    /// Run each trace's final program on its task from this set, and keep only the traces that solve
    /// their task (repeatable)
    #[arg(long)]
    tasks: Vec<String>,
    /// The student model whose tokenizer counts the tokens: a hub id or a folder [default: the
    /// config's model]
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    config: OptionalConfig,
    /// Print the audit as JSON
    #[arg(long)]
    json: bool,
}

impl ImportArgs {
    pub(super) fn run(&self) -> Result<()> {
        self.overwrite.guard("traces import", &self.out, &self.input_paths(), || self.write())
    }

    /// The files of the tasks and of the traces.
    fn input_paths(&self) -> Vec<PathBuf> {
        let task_paths = self.tasks.iter().flat_map(|source| Catalog::paths(source));
        task_paths.chain(self.input.files.clone()).collect()
    }

    fn write(&self) -> Result<()> {
        let config = self.config.load()?;
        let format = self.student_format(config.as_ref())?;
        let sandbox = self.grading_sandbox(config.as_ref())?;

        let mut curator = self.input.curator()?;
        if curator.filters.max_tokens.is_some() && format.is_none() {
            return Err(bad_input("--max-tokens needs a tokenizer", "add --model or --config"));
        }
        curator.format = format.as_ref();
        curator.verifier = sandbox.as_ref().map(|sandbox| self.verifier(sandbox)).transpose()?;

        let mut writer = TraceWriter::create(&self.out)?;
        let audit = self.input.read(&curator, |_, kept| writer.write(&kept.conversation))?;
        audit.require_some()?;
        writer.finish()?;

        let harness = config.as_ref().map(Config::harness_record);
        let warnings = audit.warnings_under(harness.as_ref());
        for warning in &warnings {
            terminal::warn(warning);
        }

        if self.json {
            let mut report = json!(audit);
            report["warnings"] = warnings.into();
            return terminal::print_json(&report);
        }
        terminal::print(&audit::draw(&audit))
    }

    /// The chat format of `--model`, or else of the config's model, if either is given.
    fn student_format(&self, config: Option<&Config>) -> Result<Option<ChatFormat>> {
        let format = match (&self.model, config) {
            (Some(model), _) => self.input.chat_format(model, None)?,
            (None, Some(Config { model, .. })) => {
                self.input.chat_format(&model.name, model.chat_format)?
            }
            (None, None) => return Ok(None),
        };
        Ok(Some(format))
    }

    /// The sandbox for `--tasks`. The inputs hold the answers, so programs must not read them.
    fn grading_sandbox(&self, config: Option<&Config>) -> Result<Option<Sandbox>> {
        if self.tasks.is_empty() {
            return Ok(None);
        }
        host::sandbox(config, &self.input_paths()).map(Some)
    }

    fn verifier<'a>(&self, sandbox: &'a Sandbox) -> Result<Verifier<'a>> {
        let catalog = host::catalog()?;
        let mut tasks = Vec::new();
        for source in &self.tasks {
            tasks.extend(catalog.tasks(source)?);
        }

        let tasks_by_id = tasks.into_iter().map(|task| (task.id.clone(), task)).collect();
        Ok(Verifier { tasks: tasks_by_id, sandbox })
    }
}
