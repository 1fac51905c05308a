//! The summary of a set of traces that `traces import`, `mask` and `plan` print.

use std::collections::BTreeMap;

use arc_jobs::curation::Audit;

use crate::figures::{share, spread};
use crate::table::facts;

pub(super) fn draw(audit: &Audit) -> String {
    let unless_zero = |count: usize| (count > 0).then(|| count.to_string());
    let lengths = spread(&audit.tokens);
    let trained_tokens = lengths.is_some().then(|| audit.trained_tokens.to_string());

    // A line without a value is left out.
    let optional_lines = [
        ("kept", Some(share(audit.kept, audit.records()))),
        ("dropped", list_counts(&audit.dropped).or(Some("none".to_owned()))),
        ("cut to fit", unless_zero(audit.cut)),
        ("duplicates kept", unless_zero(audit.duplicates)),
        ("formats", list_counts(&audit.formats)),
        ("noticed", list_counts(&audit.notes)),
        ("tokens", lengths.or(Some("not counted without --model".to_owned()))),
        ("trained tokens", trained_tokens),
        ("tool calls", spread(&audit.tool_calls)),
        ("turns with thinking", Some(share(audit.turns_with_thinking, audit.turns))),
        ("end in an answer", Some(share(audit.answered, audit.kept))),
        ("recover from a failure", Some(share(audit.recovered, audit.kept))),
    ];
    let lines: Vec<_> =
        optional_lines.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    facts(&lines)
}

fn list_counts(counts: &BTreeMap<&str, usize>) -> Option<String> {
    if counts.is_empty() {
        return None;
    }
    let items: Vec<String> =
        counts.iter().map(|(name, count)| format!("{name}: {count}")).collect();
    Some(items.join(", "))
}
