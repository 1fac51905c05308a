//! The options that `traces import` and `mask` share.

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::Place;
use arc_data::traces::ReadOptions;
use arc_jobs::curation::{Audit, Complaints, Curated, Curator, Filters};
use arc_masking::{ChatFamily, ChatFormat};
use arc_settings::TooLong;
use clap::Args;
use clap::builder::RangedU64ValueParser;

use crate::python::host;
use crate::terminal;

#[derive(Args)]
pub(super) struct Reading {
    /// Files or folders of traces: JSON, JSON Lines (also gzipped), Parquet or Harmony text
    #[arg(required = true, value_name = "FILE")]
    pub(super) files: Vec<PathBuf>,
    /// The field that holds the messages, with dots for nested ones [default: found by itself]
    #[arg(long, value_name = "FIELD")]
    messages_field: Option<String>,
    /// Give a teacher's tool another name, as in --rename-tool run_code=python (repeatable)
    #[arg(long, value_name = "OLD=NEW", value_parser = renaming)]
    rename_tool: Vec<(String, String)>,
    /// An unknown field that does not decide what is trained, as in `sft.harmless_fields` (repeatable)
    #[arg(long, value_name = "FIELD")]
    harmless_field: Vec<String>,
    /// A Python function that turns each record into chat messages, as `sft.convert`
    #[arg(long, value_name = "FILE.py:NAME")]
    convert: Option<String>,
    /// The model's chat format, as `model.chat_format` [default: chosen from its template]
    #[arg(long, value_name = "NAME")]
    chat_format: Option<ChatFamily>,
    /// The longest trace, in the model's tokens
    #[arg(long, value_name = "N", value_parser = positive())]
    max_tokens: Option<usize>,
    /// Drop a longer trace, or cut it after the last whole assistant turn that fits
    #[arg(long, value_parser = ["drop", "cut"], default_value = "drop")]
    too_long: String,
    /// Keep only the first of traces that are the same
    #[arg(long)]
    dedupe: bool,
    /// Keep only the first N traces of each task
    #[arg(long, value_name = "N", value_parser = positive())]
    max_per_task: Option<usize>,
    /// Stop at a broken record, where the default reports it and goes on
    #[arg(long)]
    strict: bool,
}

impl Reading {
    /// `configured` is the config's family, which the option overrides.
    pub(super) fn format(&self, model: &str, configured: Option<ChatFamily>) -> Result<ChatFormat> {
        let format = host::chat_format(model, self.chat_format.or(configured))?;
        format.warnings().iter().for_each(|text| terminal::warn(text));
        Ok(format)
    }

    pub(super) fn curator<'a>(&self) -> Result<Curator<'a>> {
        let Self { max_tokens, dedupe, max_per_task, strict, .. } = *self;
        let too_long = if self.too_long == "cut" { TooLong::Cut } else { TooLong::Drop };
        let rename_tools = self.rename_tool.iter().cloned().collect();
        let reading = ReadOptions {
            messages_field: self.messages_field.clone(),
            rename_tools,
            harmless_fields: self.harmless_field.clone(),
            convert: self.convert.as_deref().map(host::converter).transpose()?,
        };
        let filters = Filters { max_tokens, too_long, dedupe, max_per_task, strict };
        Ok(Curator { reading, filters, ..Curator::default() })
    }

    /// Hands on the traces that are kept, and reports the others.
    pub(super) fn run(
        &self,
        curator: &Curator,
        mut keep: impl FnMut(&Place, Curated) -> Result<()>,
    ) -> Result<Audit> {
        let mut complaints = Complaints::default();
        curator.run(&self.files, |place, verdict| match verdict {
            Ok(kept) => keep(place, kept),
            Err(rejection) => {
                complaints.about(place, &rejection).inspect(|text| terminal::warn(text));
                Ok(())
            }
        })
    }
}

pub(super) fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

fn renaming(text: &str) -> Result<(String, String), &'static str> {
    let names = text.split_once('=').filter(|(old, new)| !old.is_empty() && !new.is_empty());
    names.map(|(old, new)| (old.to_owned(), new.to_owned())).ok_or("write it as OLD=NEW")
}
