use std::collections::BTreeMap;
use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use arc_data::files::{Place, printable};
use arc_jobs::curation::earlier_tokens;
use arc_masking::{ChatFormat, Role, Tokens};
use clap::Args;

use super::audit;
use super::reading::{Reading, positive};
use crate::python::reports;
use crate::table::{facts, percent, table};
use crate::terminal;

#[derive(Args)]
pub(super) struct Mask {
    /// The student: a hub id or a folder. Only its tokenizer is needed
    #[arg(long)]
    model: String,
    #[command(flatten)]
    reading: Reading,
    /// Show only the first N samples. The totals still count all
    #[arg(long, value_name = "N", value_parser = positive())]
    limit: Option<usize>,
    /// Print a line per sample: {"input_ids": [...], "trained": [0, 1, ...], "spans": [...]}
    #[arg(long)]
    json: bool,
}

impl Mask {
    pub(super) fn run(&self) -> Result<()> {
        let format = self.reading.format(&self.model, None)?;
        let mut curator = self.reading.curator()?;
        curator.format = Some(&format);
        let (mut number, mut totals) = (0, BTreeMap::new());
        let audit = self.reading.run(&curator, |place, kept| {
            for tokens in earlier_tokens(&kept.conversation, &format)?.iter().chain([&kept.tokens])
            {
                for (role, span) in tokens.spans() {
                    *totals.entry(role).or_insert(0) += span.len();
                }
                number += 1;
                match self.limit {
                    Some(limit) if number > limit => {}
                    _ if self.json => terminal::print_json(&reports::masked(tokens))?,
                    _ => terminal::print(&draw(&format, tokens, number, place))?,
                }
            }
            Ok(())
        })?;
        audit.require_some()?;
        audit.warnings(None).iter().for_each(|text| terminal::warn(text));
        let summary = facts(&audit::describe(&audit));
        if self.json {
            terminal::note(summary.trim_end());
            return Ok(());
        }
        terminal::print(&format!("{}\n{summary}", draw_totals(&totals)))
    }
}

/// Each role starts a line, and the margin names it, so the text cannot pass for another role
/// and colour adds nothing that is needed. `↵` shows to which side a newline belongs.
fn draw(format: &ChatFormat, tokens: &Tokens, number: usize, place: &Place) -> String {
    let (bold, trained) =
        (Style::new().bold(), tokens.trained().filter(|trained| *trained).count());
    let place = place.to_string();
    let (place, length) = (printable(&place), tokens.len());
    let mut text = format!(
        "{bold}sample {number}{bold:#} ({place}): {length} tokens, {trained} trained (+)\n"
    );
    for (role, span) in tokens.spans() {
        let (style, mark) = (style_of(role), if role.is_trained() { '+' } else { ' ' });
        for line in format.decode(&tokens.ids()[span]).split_inclusive('\n') {
            let line = printable(line).replace('\n', "↵");
            let _ = writeln!(text, "{style}{:>11} {mark}│ {line}{style:#}", role.name());
        }
    }
    text + "\n"
}

fn draw_totals(totals: &BTreeMap<Role, usize>) -> String {
    let all: usize = totals.values().sum();
    let row = |name: &str, trained: &str, count: usize| {
        let share = percent(count as f64 / all as f64);
        vec![name.to_owned(), trained.to_owned(), count.to_string(), share]
    };
    let each = |(role, count): (&Role, &usize)| {
        row(role.name(), if role.is_trained() { "yes" } else { "no" }, *count)
    };
    let rows: Vec<_> = totals.iter().map(each).chain([row("total", "", all)]).collect();
    table(&["role", "trained", "tokens", "share"], 2, &rows)
}

/// Trained roles are bold.
fn style_of(role: Role) -> Style {
    match role {
        Role::Frame => Style::new().dimmed(),
        Role::System => AnsiColor::Blue.on_default(),
        Role::User | Role::Example => Style::new(),
        Role::ToolResult => AnsiColor::Yellow.on_default(),
        Role::Thinking => AnsiColor::Magenta.on_default().bold(),
        Role::ToolCall => AnsiColor::Cyan.on_default().bold(),
        Role::Answer | Role::Sampled => AnsiColor::Green.on_default().bold(),
        Role::Stop => AnsiColor::Red.on_default().bold(),
    }
}
