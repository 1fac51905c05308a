//! The arguments with which `traces import` and `mask` read and filter traces.

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::Place;
use arc_data::traces::ReadOptions;
use arc_jobs::curation::{Audit, Complaints, Curated, Curator, Filters};
use arc_masking::{ChatFamily, ChatFormat};
use arc_settings::TooLong;
use clap::Args;

use super::parsers::positive;
use crate::python::{hub, plugins};
use crate::terminal;

#[derive(Args)]
pub(super) struct TraceInput {
    /// The files or folders of traces, in JSON, JSON Lines (also gzipped), Parquet or Harmony text
    #[arg(required = true, value_name = "FILE")]
    pub(super) files: Vec<PathBuf>,
    /// The field of a record that holds its messages. Use dots for a nested field [default: detected]
    #[arg(long, value_name = "FIELD")]
    messages_field: Option<String>,
    /// Rename a tool that the teacher calls, as in --rename-tool run_code=python (repeatable)
    #[arg(long, value_name = "OLD=NEW", value_parser = parse_renaming)]
    rename_tool: Vec<ToolRenaming>,
    /// Keep records that have this field, although its name suggests that it marks what to train. This
    /// is the same as `sft.harmless_fields` (repeatable)
    #[arg(long, value_name = "FIELD")]
    harmless_field: Vec<String>,
    /// A Python function that turns each record into chat messages. This is the same as `sft.convert`
    #[arg(long, value_name = "FILE.py:NAME")]
    convert: Option<String>,
    /// The model's chat format. This is the same as `model.chat_format` [default: detected from the
    /// model's chat template]
    #[arg(long, value_name = "NAME")]
    chat_format: Option<ChatFamily>,
    /// The maximum length of a trace, in the model's tokens
    #[arg(long, value_name = "N", value_parser = positive())]
    max_tokens: Option<usize>,
    /// What to do with a trace that exceeds --max-tokens: drop it, or cut it after the last whole
    /// assistant turn that fits
    #[arg(long, value_parser = ["drop", "cut"], default_value = "drop")]
    too_long: String,
    /// Drop each trace that duplicates an earlier one
    #[arg(long)]
    dedupe: bool,
    /// Keep only the first N traces of each task
    #[arg(long, value_name = "N", value_parser = positive())]
    max_per_task: Option<usize>,
    /// Fail at the first broken record, instead of reporting it and continuing
    #[arg(long)]
    strict: bool,
}

impl TraceInput {
    /// The chat format of `model`. `--chat-format` overrides the `configured` family.
    pub(super) fn chat_format(
        &self,
        model: &str,
        configured: Option<ChatFamily>,
    ) -> Result<ChatFormat> {
        let format = hub::chat_format(model, self.chat_format.or(configured))?;
        for warning in format.warnings() {
            terminal::warn(warning);
        }
        Ok(format)
    }

    pub(super) fn curator<'a>(&self) -> Result<Curator<'a>> {
        let renamings = self.rename_tool.iter().map(|tool| (tool.old.clone(), tool.new.clone()));
        let reading = ReadOptions {
            messages_field: self.messages_field.clone(),
            rename_tools: renamings.collect(),
            harmless_fields: self.harmless_field.clone(),
            convert: self.convert.as_deref().map(plugins::converter).transpose()?,
        };
        let filters = Filters {
            max_tokens: self.max_tokens,
            too_long: if self.too_long == "cut" { TooLong::Cut } else { TooLong::Drop },
            dedupe: self.dedupe,
            max_per_task: self.max_per_task,
            strict: self.strict,
        };
        Ok(Curator { reading, filters, ..Curator::default() })
    }

    /// Reads the files, calls `on_kept` with each trace that `curator` keeps, and warns of the others.
    pub(super) fn read(
        &self,
        curator: &Curator,
        mut on_kept: impl FnMut(&Place, Curated) -> Result<()>,
    ) -> Result<Audit> {
        let mut complaints = Complaints::default();
        curator.run(&self.files, |place, verdict| match verdict {
            Ok(kept) => on_kept(place, kept),
            Err(rejection) => {
                if let Some(warning) = complaints.about(place, &rejection) {
                    terminal::warn(&warning);
                }
                Ok(())
            }
        })
    }
}

#[derive(Clone)]
struct ToolRenaming {
    old: String,
    new: String,
}

fn parse_renaming(text: &str) -> Result<ToolRenaming, &'static str> {
    match text.split_once('=') {
        Some((old, new)) if !old.is_empty() && !new.is_empty() => {
            Ok(ToolRenaming { old: old.to_owned(), new: new.to_owned() })
        }
        _ => Err("write it as OLD=NEW"),
    }
}
