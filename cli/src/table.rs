//! Lays out results in aligned columns.

use std::fmt::Write;

use anstyle::Style;
use arc_data::files::printable;

/// Columns under a bold header. The first `label_columns` are aligned left, and the others right.
pub(crate) fn table(header: &[&str], label_columns: usize, rows: &[Vec<String>]) -> String {
    let mut all_rows: Vec<Vec<String>> = vec![header.iter().map(|title| escaped(title)).collect()];
    for row in rows {
        all_rows.push(row.iter().map(|cell| escaped(cell)).collect());
    }

    let widest_cell = |column: usize| all_rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..header.len()).filter_map(widest_cell).collect();

    let mut text = String::new();
    for (index, row) in all_rows.iter().enumerate() {
        let mut cells = Vec::new();
        for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
            if column < label_columns {
                cells.push(format!("{cell:<width$}"));
            } else {
                cells.push(format!("{cell:>width$}"));
            }
        }

        let style = if index == 0 { Style::new().bold() } else { Style::new() };
        let _ = writeln!(text, "{style}{}{style:#}", cells.join("  ").trim_end());
    }
    text
}

/// A cell may hold text from a file, such as a task's id, which must not start a row of its own.
fn escaped(cell: &str) -> String {
    printable(cell).replace('\n', "\\n")
}

/// A name and its value.
pub(crate) type Fact<'a> = (&'a str, String);

/// One fact on each line, with the values aligned.
pub(crate) fn facts(facts: &[Fact]) -> String {
    let width = facts.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    facts.iter().map(|(name, value)| format!("{name:<width$}  {}\n", printable(value))).collect()
}
