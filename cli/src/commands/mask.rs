//! `arc-train mask`

use std::collections::BTreeMap;
use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use arc_data::files::{Place, printable};
use arc_jobs::curation::earlier_tokens;
use arc_masking::{ChatFormat, Role, Tokens};
use clap::Args;

use super::audit;
use super::parsers::positive;
use super::trace_input::TraceInput;
use crate::figures::percent;
use crate::python::reports;
use crate::table::table;
use crate::terminal;

#[derive(Args)]
pub(super) struct MaskArgs {
    /// The student model: a hub id or a folder. Only its tokenizer is needed
    #[arg(long)]
    model: String,
    #[command(flatten)]
    input: TraceInput,
    /// Show only the first N samples. The totals still count all samples
    #[arg(long, value_name = "N", value_parser = positive())]
    limit: Option<usize>,
    /// Print one line of JSON for each sample: {"input_ids": [...], "trained": [0, 1, ...],
    /// "spans": [...]}
    #[arg(long)]
    json: bool,
}

impl MaskArgs {
    pub(super) fn run(&self) -> Result<()> {
        let format = self.input.chat_format(&self.model, None)?;
        let mut curator = self.input.curator()?;
        curator.format = Some(&format);

        let mut sample_number = 0;
        let mut tokens_by_role = BTreeMap::new();
        let audit = self.input.read(&curator, |place, kept| {
            // Each segment of a trace is a sample of its own.
            let earlier_segments = earlier_tokens(&kept.conversation, &format)?;
            for tokens in earlier_segments.iter().chain([&kept.tokens]) {
                sample_number += 1;
                for (role, span) in tokens.spans() {
                    *tokens_by_role.entry(role).or_insert(0) += span.len();
                }

                if self.limit.is_some_and(|limit| sample_number > limit) {
                    continue;
                }
                if self.json {
                    terminal::print_json(&reports::masked(tokens))?;
                } else {
                    terminal::print(&draw_sample(&format, tokens, sample_number, place))?;
                }
            }
            Ok(())
        })?;

        audit.require_some()?;
        for warning in audit.warnings(None) {
            terminal::warn(&warning);
        }

        let summary = audit::draw(&audit);
        if self.json {
            terminal::note(summary.trim_end());
            return Ok(());
        }
        terminal::print(&format!("{}\n{summary}", draw_totals(&tokens_by_role)))
    }
}

/// Each span starts a new line, and the margin names its role. The text therefore cannot pass for
/// another role's, and can be read without colours. `↵` shows which span a newline belongs to.
fn draw_sample(format: &ChatFormat, tokens: &Tokens, number: usize, place: &Place) -> String {
    let bold = Style::new().bold();
    let place = place.to_string();
    let place = printable(&place);
    let length = tokens.len();
    let trained = tokens.trained().filter(|&is_trained| is_trained).count();
    let mut text = format!(
        "{bold}sample {number}{bold:#} ({place}): {length} tokens, {trained} trained (+)\n"
    );

    for (role, span) in tokens.spans() {
        let style = style_of(role);
        let mark = if role.is_trained() { '+' } else { ' ' };
        for line in format.decode(&tokens.ids()[span]).split_inclusive('\n') {
            let line = printable(line).replace('\n', "↵");
            let _ = writeln!(text, "{style}{:>11} {mark}│ {line}{style:#}", role.name());
        }
    }
    text + "\n"
}

fn draw_totals(tokens_by_role: &BTreeMap<Role, usize>) -> String {
    let total: usize = tokens_by_role.values().sum();
    let row = |name: &str, trained: &str, count: usize| {
        let share = percent(count as f64 / total as f64);
        vec![name.to_owned(), trained.to_owned(), count.to_string(), share]
    };

    let mut rows = Vec::new();
    for (role, &count) in tokens_by_role {
        let trained = if role.is_trained() { "yes" } else { "no" };
        rows.push(row(role.name(), trained, count));
    }
    rows.push(row("total", "", total));
    table(&["role", "trained", "tokens", "share"], 2, &rows)
}

/// Trained roles are bold.
fn style_of(role: Role) -> Style {
    match role {
        Role::Frame => Style::new().dimmed(),
        Role::System => AnsiColor::Blue.on_default(),
        Role::User | Role::Example | Role::Hint => Style::new(),
        Role::ToolResult => AnsiColor::Yellow.on_default(),
        Role::Thinking => AnsiColor::Magenta.on_default().bold(),
        Role::ToolCall => AnsiColor::Cyan.on_default().bold(),
        Role::Answer | Role::Sampled => AnsiColor::Green.on_default().bold(),
        Role::Stop => AnsiColor::Red.on_default().bold(),
    }
}
