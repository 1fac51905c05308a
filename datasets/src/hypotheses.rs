//! What the search teacher can think of, simplest first.

use std::collections::BTreeMap;

use arc_puzzles::Pair;

/// How an output's size follows from its input's.
#[derive(Clone, Copy, PartialEq)]
enum Size {
    /// Height and width are multiplied by these.
    Times(usize, usize),
    /// They change places.
    Turned,
    /// Both double, and the input is square.
    SquareDoubled,
}

/// The size, the idea in words, and a numpy expression over the array `g`.
const OPERATIONS: [(Size, &str, &str); 13] = [
    (Size::Times(1, 1), "a flip from left to right", "np.fliplr(g)"),
    (Size::Times(1, 1), "a flip from top to bottom", "np.flipud(g)"),
    (Size::Times(1, 1), "a half turn", "np.rot90(g, 2)"),
    (Size::Turned, "the transpose", "g.T"),
    (Size::Turned, "a turn to the left", "np.rot90(g)"),
    (Size::Turned, "a turn to the right", "np.rot90(g, -1)"),
    (Size::Times(1, 2), "a copy beside it", "np.hstack([g, g])"),
    (Size::Times(1, 2), "its mirror image beside it", "np.hstack([g, np.fliplr(g)])"),
    (Size::Times(2, 1), "its mirror image below it", "np.vstack([g, np.flipud(g)])"),
    (Size::Times(2, 1), "its mirror image above it", "np.vstack([np.flipud(g), g])"),
    (Size::Times(2, 2), "doubling each cell", "g.repeat(2, 0).repeat(2, 1)"),
    (Size::Times(2, 2), "mirroring both ways", "np.pad(g, [(0, n) for n in g.shape], 'symmetric')"),
    (
        Size::SquareDoubled,
        "four turned copies",
        "np.block([[g, np.rot90(g, -1)], [np.rot90(g), np.rot90(g, 2)]])",
    ),
];

const OBSERVATIONS: [(Size, &str); 5] = [
    (Size::Times(1, 1), "The size stays."),
    (Size::Turned, "Height and width swap."),
    (Size::Times(1, 2), "The width doubles."),
    (Size::Times(2, 1), "The height doubles."),
    (Size::Times(2, 2), "Both sides double."),
];

pub(crate) struct Hypothesis {
    pub(crate) idea: &'static str,
    pub(crate) expression: String,
}

impl Size {
    fn holds_for(self, pairs: &[Pair]) -> bool {
        pairs.iter().all(|Pair { input, output }| {
            let (height, width) = (input.height(), input.width());
            let expected = match self {
                Self::Times(down, across) => (down * height, across * width),
                Self::Turned => (width, height),
                Self::SquareDoubled => (2 * width, 2 * height),
            };
            (output.height(), output.width()) == expected
                && (self != Self::SquareDoubled || height == width)
        })
    }
}

/// A true sentence about the sizes, if one of the known ones is.
pub(crate) fn observe(pairs: &[Pair]) -> Option<&'static str> {
    OBSERVATIONS.into_iter().find(|(size, _)| size.holds_for(pairs)).map(|(_, sentence)| sentence)
}

/// The hypotheses that the sizes allow. Whether one fits is left for the sandbox to say.
pub(crate) fn candidates(pairs: &[Pair]) -> Vec<Hypothesis> {
    let possible = OPERATIONS.into_iter().filter(|(size, ..)| size.holds_for(pairs));
    let fixed = possible.map(|(_, idea, code)| Hypothesis { idea, expression: code.to_owned() });
    fixed.chain(Size::Times(1, 1).holds_for(pairs).then(|| recolouring(pairs))).collect()
}

/// Gives each colour what it first becomes.
fn recolouring(pairs: &[Pair]) -> Hypothesis {
    let mut table = BTreeMap::new();
    for (before, after) in pairs.iter().flat_map(|p| p.input.cells().iter().zip(p.output.cells())) {
        table.entry(before).or_insert(after);
    }
    table.retain(|before, after| before != after);
    let expression = format!("np.vectorize(lambda c: {table:?}.get(c, c))(g)");
    Hypothesis { idea: "replacing colours", expression }
}
