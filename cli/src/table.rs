use std::fmt::Write;

use anstyle::Style;
use arc_data::files::printable;
use arc_jobs::curation::Spread;

/// Columns under a bold header. The first `labels` are aligned left, and the figures right.
pub(crate) fn table(header: &[&str], labels: usize, rows: &[Vec<String>]) -> String {
    let header: Vec<String> = header.iter().map(|title| (*title).to_owned()).collect();
    let safe =
        |row: &Vec<String>| row.iter().map(|cell| printable(cell).replace('\n', "\\n")).collect();
    let rows: Vec<Vec<String>> = [&header].into_iter().chain(rows).map(safe).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..header.len()).filter_map(width).collect();

    let mut text = String::new();
    for (number, row) in rows.iter().enumerate() {
        let pad = |(column, (cell, &width)): (usize, (&String, &usize))| {
            if column < labels { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        };
        let cells: Vec<String> = row.iter().zip(&widths).enumerate().map(pad).collect();
        let style = if number == 0 { Style::new().bold() } else { Style::new() };
        let _ = writeln!(text, "{style}{}{style:#}", cells.join("  ").trim_end());
    }
    text
}

/// A name and a value on each line.
pub(crate) fn facts(facts: &[(&str, String)]) -> String {
    let width = facts.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    facts.iter().map(|(name, value)| format!("{name:<width$}  {}\n", printable(value))).collect()
}

pub(crate) fn share(part: usize, whole: usize) -> String {
    format!("{part} of {whole} ({})", percent(part as f64 / whole.max(1) as f64))
}

pub(crate) fn spread(values: &Spread) -> Option<String> {
    let [least, median, high, most] = [0.0, 0.5, 0.9, 1.0].map(|share| values.quantile(share));
    Some(format!("median {}, 90th percentile {}, from {} to {}", median?, high?, least?, most?))
}

pub(crate) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub(crate) fn interval([low, high]: [f64; 2]) -> String {
    format!("{:.1} to {}", 100.0 * low, percent(high))
}
