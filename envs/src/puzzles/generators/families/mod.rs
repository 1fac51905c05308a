//! The built-in kinds of puzzle. Their rules are written apart from the search teacher's
//! operations, in another language, so each checks the other.

mod objects;
mod rules;
mod sketch;

use anyhow::Result;
use arc_data::files::{bad_input, suggest};
use arc_data::puzzles::Grid;

use self::rules::{above, beside, mirror_right, upscale};

pub(crate) use self::sketch::Sketch;

#[derive(Clone, Copy, Debug)]
pub struct Family {
    pub name: &'static str,
    /// 1 is one operation on the whole grid, and 2 one that depends on what the grid holds.
    /// 3 compares or moves objects, or takes two steps.
    pub grade: u8,
    /// The side below which its inputs have no room for what they must show.
    pub least_side: usize,
    pub(crate) rule: Rule,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    /// Moves cells in the same way in every puzzle.
    Fixed(fn(&Grid) -> Grid),
    /// Replaces colours by a table that each puzzle has for itself.
    Recolour,
    /// Works on a scene that is drawn for it, on black.
    Scene(Draw, Change),
}

type Draw = fn(Sketch) -> Grid;
/// It is given the colour that its puzzle paints with. `None` if the grid leaves the result open.
type Change = fn(&Grid, u8) -> Option<Grid>;

const fn fixed(name: &'static str, rule: fn(&Grid) -> Grid) -> Family {
    Family { name, grade: 1, least_side: 2, rule: Rule::Fixed(rule) }
}

const fn scene(name: &'static str, grade: u8, side: usize, draw: Draw, change: Change) -> Family {
    Family { name, grade, least_side: side, rule: Rule::Scene(draw, change) }
}

impl Family {
    /// Every family, the easiest first.
    pub const ALL: &[Family] = &[
        fixed("flip-lr", Grid::flip_lr),
        fixed("flip-ud", Grid::flip_ud),
        fixed("rotate-left", |g| g.rotate(1)),
        fixed("rotate-half", |g| g.rotate(2)),
        fixed("rotate-right", |g| g.rotate(3)),
        fixed("transpose", Grid::transpose),
        fixed("mirror-right", mirror_right),
        fixed("repeat-right", |g| beside(g, g)),
        fixed("mirror-down", |g| above(g, &g.flip_ud())),
        fixed("mirror-up", |g| above(&g.flip_ud(), g)),
        fixed("mirror-both", |g| above(&mirror_right(g), &mirror_right(g).flip_ud())),
        fixed("pinwheel", |g| above(&beside(g, &g.rotate(3)), &beside(&g.rotate(1), &g.rotate(2)))),
        fixed("upscale", upscale),
        Family { name: "recolour", grade: 1, least_side: 2, rule: Rule::Recolour },
        scene("fall-down", 2, 3, Sketch::specks, |g, _| Some(rules::fall(g, 0))),
        scene("fall-left", 2, 3, Sketch::specks, |g, _| Some(rules::fall(g, 1))),
        scene("fall-up", 2, 3, Sketch::specks, |g, _| Some(rules::fall(g, 2))),
        scene("fall-right", 2, 3, Sketch::specks, |g, _| Some(rules::fall(g, 3))),
        scene("complete-mirror", 2, 4, Sketch::lopsided, |g, _| Some(rules::complete_mirror(g))),
        scene("crop", 2, 4, Sketch::patch, |g, _| objects::crop(g)),
        scene("denoise", 2, 6, Sketch::noisy_blobs, |g, _| Some(objects::denoise(g))),
        scene("outline", 2, 6, Sketch::blobs, |g, ink| Some(rules::outline(g, ink))),
        scene("hollow", 2, 7, Sketch::blocks, |g, _| Some(rules::hollow(g))),
        scene("fill-enclosed", 2, 7, Sketch::frames, |g, ink| Some(objects::fill_enclosed(g, ink))),
        scene("join-dots", 2, 5, Sketch::dot_pairs, |g, _| Some(rules::join_dots(g))),
        scene("count-cells", 2, 3, Sketch::few_cells, |g, _| rules::count_cells(g)),
        scene("commonest-colour", 2, 3, Sketch::mosaic, |g, _| rules::commonest_colour(g)),
        scene("self-tile", 2, 2, Sketch::motif, |g, _| rules::self_tile(g)),
        scene("largest-object", 3, 7, Sketch::blobs, |g, _| objects::largest(g)),
        scene("smallest-object", 3, 7, Sketch::blobs, |g, _| objects::smallest(g)),
        scene("mark-largest", 3, 7, Sketch::blobs, objects::mark_largest),
        scene("count-objects", 3, 7, Sketch::blobs, objects::count),
        scene("drop-objects", 3, 7, Sketch::blobs, |g, _| Some(objects::settle(g))),
        scene("repair-symmetry", 3, 6, Sketch::damaged, |g, _| rules::repair_symmetry(g)),
        scene("crop-mirror", 3, 4, Sketch::patch, |g, _| Some(mirror_right(&objects::crop(g)?))),
        scene("crop-upscale", 3, 4, Sketch::patch, |g, _| Some(upscale(&objects::crop(g)?))),
        scene("crop-self-tile", 3, 4, Sketch::patch, |g, _| rules::self_tile(&objects::crop(g)?)),
    ];

    pub fn named(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|family| family.name == name).ok_or_else(|| {
            let hint = suggest(name, Self::ALL.iter().map(|family| family.name));
            bad_input(format!("there is no puzzle family `{name}`"), hint)
        })
    }

    pub(crate) fn needs_squares(&self) -> bool {
        self.name == "pinwheel"
    }
}
