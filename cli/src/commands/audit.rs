//! Prints an audit of traces.

use std::collections::BTreeMap;

use arc_jobs::curation::Audit;

use crate::table::{share, spread};

pub(super) fn describe(audit: &Audit) -> Vec<(&'static str, String)> {
    let if_any = |count: usize| (count > 0).then(|| count.to_string());
    let lengths = spread(&audit.tokens);
    let trained = lengths.is_some().then(|| audit.trained_tokens.to_string());
    let facts = [
        ("kept", Some(share(audit.kept, audit.records()))),
        ("dropped", counts(&audit.dropped).or(Some("none".to_owned()))),
        ("cut to fit", if_any(audit.cut)),
        ("duplicates kept", if_any(audit.duplicates)),
        ("formats", counts(&audit.formats)),
        ("noticed", counts(&audit.notes)),
        ("tokens", lengths.or(Some("not counted without --model".to_owned()))),
        ("trained tokens", trained),
        ("tool calls", spread(&audit.tool_calls)),
        ("turns with thinking", Some(share(audit.turns_with_thinking, audit.turns))),
        ("end in an answer", Some(share(audit.answered, audit.kept))),
        ("recover from a failure", Some(share(audit.recovered, audit.kept))),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn counts(counts: &BTreeMap<&str, usize>) -> Option<String> {
    let each: Vec<String> = counts.iter().map(|(name, count)| format!("{name}: {count}")).collect();
    (!each.is_empty()).then(|| each.join(", "))
}
