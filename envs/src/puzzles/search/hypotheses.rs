//! The search teacher's first phase: hypotheses about the whole grid, which it tests one at a time,
//! simplest first.

use std::collections::BTreeMap;

use arc_data::puzzles::Pair;

pub(crate) struct Hypothesis {
    /// The hypothesis in words, for the teacher's reasoning.
    pub(crate) idea: &'static str,
    /// A numpy expression over the array `g`.
    pub(crate) expression: String,
}

// Each entry of these tables is a hypothesis's idea and expression.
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

/// Returns a remark on how the area grows, and the hypotheses that agree with that growth.
/// `area_ratios` is the set of ratios of output area to input area, as Python prints it. Whether a
/// hypothesis fits the examples is left for the sandbox to say.
///
/// The remark repeats the ratio. A small student learns to copy it within a hundred traces, and
/// without that step it learns to ignore the tool's result.
pub(crate) fn candidates(area_ratios: &str, pairs: &[Pair]) -> (&'static str, Vec<Hypothesis>) {
    match area_ratios {
        "{1.0}" => {
            let mut hypotheses = from_table(SAME_AREA);
            hypotheses.push(recolouring(pairs));
            ("The ratio is {1.0}. The area stays.", hypotheses)
        }
        "{2.0}" => ("The ratio is {2.0}. The area doubles.", from_table(TWICE_THE_AREA)),
        "{4.0}" => ("The ratio is {4.0}. Four times the area.", from_table(FOUR_TIMES_THE_AREA)),
        _ => ("The area changes otherwise.", Vec::new()),
    }
}

fn from_table(table: &[(&'static str, &str)]) -> Vec<Hypothesis> {
    table
        .iter()
        .map(|&(idea, expression)| Hypothesis { idea, expression: expression.into() })
        .collect()
}

/// The hypothesis that each colour always becomes what it becomes the first time it appears.
fn recolouring(pairs: &[Pair]) -> Hypothesis {
    let mut table = BTreeMap::new();
    for pair in pairs {
        for (before, after) in pair.input.cells().iter().zip(pair.output.cells()) {
            table.entry(before).or_insert(after);
        }
    }
    table.retain(|before, after| before != after);

    // The debug form of a map of numbers is also a Python dictionary.
    let dictionary = format!("{table:?}");
    Hypothesis { idea: "replacing colours", expression: recoloured(&dictionary, "g") }
}

/// Wraps the expression `grid` in code that replaces its colours by the Python dictionary `table`.
pub(crate) fn recoloured(table: &str, grid: &str) -> String {
    format!("np.vectorize(lambda c: {table}.get(c, c))({grid})")
}
