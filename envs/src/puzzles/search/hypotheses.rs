//! What the search teacher tries first, one at a time and simplest first.

use std::collections::BTreeMap;

use arc_data::puzzles::Pair;

pub(crate) struct Hypothesis {
    pub(crate) idea: &'static str,
    /// A numpy expression over the array `g`.
    pub(crate) expression: String,
}

const SAME_AREA: &[(&str, &str)] = &[
    ("a flip from left to right", "np.fliplr(g)"),
    ("a flip from top to bottom", "np.flipud(g)"),
    ("a half turn", "np.rot90(g, 2)"),
    ("the transpose", "g.T"),
    ("a turn to the left", "np.rot90(g)"),
    ("a turn to the right", "np.rot90(g, -1)"),
];

const TWICE_THE_AREA: &[(&str, &str)] = &[
    ("a copy beside it", "np.hstack([g, g])"),
    ("its mirror image beside it", "np.hstack([g, np.fliplr(g)])"),
    ("its mirror image below it", "np.vstack([g, np.flipud(g)])"),
    ("its mirror image above it", "np.vstack([np.flipud(g), g])"),
];

const FOUR_TIMES_THE_AREA: &[(&str, &str)] = &[
    ("doubling each cell", "g.repeat(2, 0).repeat(2, 1)"),
    ("mirroring both ways", "np.pad(g, [(0, n) for n in g.shape], 'symmetric')"),
    ("four turned copies", "np.block([[g, np.rot90(g, -1)], [np.rot90(g), np.rot90(g, 2)]])"),
];

/// A remark on how the area grows, and the hypotheses that this allows. `growth` is the set of
/// ratios as Python prints it. Whether a hypothesis fits is left for the sandbox to say.
pub(crate) fn candidates(growth: &str, pairs: &[Pair]) -> (&'static str, Vec<Hypothesis>) {
    let (remark, operations, last) = match growth {
        "{1.0}" => ("The area stays.", SAME_AREA, Some(recolouring(pairs))),
        "{2.0}" => ("The area doubles.", TWICE_THE_AREA, None),
        "{4.0}" => ("Four times the area.", FOUR_TIMES_THE_AREA, None),
        _ => ("The area changes otherwise.", &[][..], None),
    };
    let fixed = operations.iter().map(|&(idea, code)| Hypothesis { idea, expression: code.into() });
    (remark, fixed.chain(last).collect())
}

/// Gives each colour what it first becomes.
fn recolouring(pairs: &[Pair]) -> Hypothesis {
    let mut table = BTreeMap::new();
    for (before, after) in pairs.iter().flat_map(|p| p.input.cells().iter().zip(p.output.cells())) {
        table.entry(before).or_insert(after);
    }
    table.retain(|before, after| before != after);
    Hypothesis { idea: "replacing colours", expression: recoloured(&format!("{table:?}"), "g") }
}

/// The expression that applies a Python dictionary of colours to another expression.
pub(crate) fn recoloured(table: &str, grid: &str) -> String {
    format!("np.vectorize(lambda c: {table}.get(c, c))({grid})")
}
