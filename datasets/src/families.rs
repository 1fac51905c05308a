//! The rules of generated puzzles. They are written apart from the search teacher's hypotheses,
//! in another language, so each checks the other.

use anyhow::Result;
use arc_files::{bad_input, suggest};
use arc_puzzles::Grid;

/// A kind of puzzle.
#[derive(Clone, Copy, Debug)]
pub struct Family {
    /// What `puzzles generate` calls it.
    pub name: &'static str,
    pub(crate) rule: Rule,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    /// Moves cells in the same way in every puzzle.
    Fixed(fn(&Grid) -> Grid),
    /// Replaces colours by a table that each puzzle has for itself.
    Recolour,
}

const fn fixed(name: &'static str, rule: fn(&Grid) -> Grid) -> Family {
    Family { name, rule: Rule::Fixed(rule) }
}

impl Family {
    /// Every family.
    pub const ALL: [Family; 14] = [
        fixed("flip-lr", Grid::flip_lr),
        fixed("flip-ud", Grid::flip_ud),
        fixed("rotate-left", |g| g.rotate(1)),
        fixed("rotate-half", |g| g.rotate(2)),
        fixed("rotate-right", |g| g.rotate(3)),
        fixed("transpose", Grid::transpose),
        fixed("mirror-right", |g| beside(g, &g.flip_lr())),
        fixed("repeat-right", |g| beside(g, g)),
        fixed("mirror-down", |g| above(g, &g.flip_ud())),
        fixed("mirror-up", |g| above(&g.flip_ud(), g)),
        fixed("mirror-both", |g| {
            above(&beside(g, &g.flip_lr()), &beside(&g.flip_ud(), &g.rotate(2)))
        }),
        fixed("pinwheel", |g| above(&beside(g, &g.rotate(3)), &beside(&g.rotate(1), &g.rotate(2)))),
        fixed("upscale", |g| {
            Grid::from_fn(2 * g.height(), 2 * g.width(), |r, c| g.at(r / 2, c / 2))
        }),
        Family { name: "recolour", rule: Rule::Recolour },
    ];

    /// The family of that name.
    pub fn named(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|family| family.name == name).ok_or_else(|| {
            let hint = suggest(name, Self::ALL.map(|family| family.name));
            bad_input(format!("there is no puzzle family `{name}`"), hint)
        })
    }

    pub(crate) fn needs_squares(&self) -> bool {
        self.name == "pinwheel"
    }
}

fn beside(left: &Grid, right: &Grid) -> Grid {
    let edge = left.width();
    let colour = |r, c| if c < edge { left.at(r, c) } else { right.at(r, c - edge) };
    Grid::from_fn(left.height(), edge + right.width(), colour)
}

fn above(top: &Grid, bottom: &Grid) -> Grid {
    beside(&top.transpose(), &bottom.transpose()).transpose()
}
