//! Solves levels in which a click recolours whole clusters of pixels, as in Lights Out.
//!
//! The solver first clicks each cluster once, to see which clusters that click recolours. A cluster
//! that some click recolours is called a tile. Clicks add up modulo the number of colours, so the
//! clicks that produce a given board are the solution of a linear system. The level's goal is
//! unknown, so the solver tries its guesses in turn.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::iter::{repeat_n, successors};

use crate::games::players::goals::{Board, Goal};
use crate::games::players::modular::solve;
use crate::games::players::player::PlannedActions;
use crate::games::{Action, Frame, Object, PIXELS, find_objects};

/// A larger object is taken to be a floor or a wall.
const MAX_CLUSTER_AREA: usize = PIXELS / 8;
const MAX_PROBED_CLUSTERS: usize = 128;
/// How many pixels outside the recoloured clusters a click may change, as an action counter does.
const MAX_UNEXPLAINED_PIXELS: usize = 16;
/// The numbers of colours that a tile may cycle through. The linear solver needs a prime.
const CYCLE_LENGTHS: [usize; 3] = [2, 3, 5];
const MAX_CYCLE_LENGTH: usize = CYCLE_LENGTHS[CYCLE_LENGTHS.len() - 1];

/// The solver for one level. It refers to each cluster by its index in `clusters`.
#[derive(Default)]
pub(crate) struct ClusterSolver {
    clusters: Vec<Object>,
    /// The clusters that have yet to be clicked, with the next one last.
    unprobed: Vec<usize>,
    /// The click whose effect the next frame will show.
    pending_probe: Option<Probe>,
    /// For each cluster that responds to a click, the clusters that the click recolours.
    effects: BTreeMap<usize, Vec<usize>>,
    /// The colour that each colour becomes when a tile is recoloured.
    next_colour: BTreeMap<u8, u8>,
    /// The goals that have yet to be tried, with the next one last. `None` until probing is
    /// complete.
    goals: Option<Vec<Goal>>,
    /// The goal of the latest plan, unless that plan was already a retry.
    goal_to_retry: Option<Goal>,
    next_plan_is_retry: bool,
}

/// A click that is made in order to see its effect.
struct Probe {
    cluster: usize,
    frame_before: Frame,
}

impl ClusterSolver {
    pub(crate) fn new(frame: &Frame) -> Self {
        let mut clusters = find_objects(frame, |_| false);
        clusters.retain(|cluster| (2..=MAX_CLUSTER_AREA).contains(&cluster.pixels.len()));

        // Likely tiles are probed first: they are numerous, and larger than the details drawn on
        // them.
        let priority = |cluster: &Object| {
            let same_size = clusters
                .iter()
                .filter(|other| other.width == cluster.width && other.height == cluster.height);
            cluster.pixels.len() * same_size.count()
        };
        let mut unprobed: Vec<usize> = (0..clusters.len()).collect();
        unprobed.sort_by_cached_key(|&index| Reverse(priority(&clusters[index])));
        unprobed.truncate(MAX_PROBED_CLUSTERS);
        unprobed.reverse();

        Self { clusters, unprobed, ..Self::default() }
    }

    /// Notes that the latest click has lost the level, so the next frame does not show the click's
    /// effect. The current goal gets one retry, because the level may just have run out of actions.
    pub(crate) fn note_lost_level(&mut self) {
        self.pending_probe = None;
        self.next_plan_is_retry = self.goal_to_retry.is_some();
        if let Some(goals) = &mut self.goals {
            goals.extend(self.goal_to_retry.take());
        }
    }

    /// The next clicks. `None` if the level does not behave as the solver assumes, or if every goal
    /// has been tried.
    pub(crate) fn plan(&mut self, frame: &Frame) -> Option<PlannedActions> {
        if let Some(probe) = self.pending_probe.take() {
            let is_consistent = self.learn(&probe, frame);
            if !is_consistent {
                return None;
            }
        }
        if let Some(cluster) = self.unprobed.pop() {
            return Some(self.probe(cluster, frame, "See what this one toggles."));
        }
        match self.colour_cycle() {
            Some(cycle) => self.pursue_next_goal(&cycle, frame),
            None => self.probe_next_colour(frame),
        }
    }

    /// Whether probing has produced a complete model of the clicks, even if no goal has won.
    pub(crate) fn has_model(&self) -> bool {
        self.goals.is_some()
    }

    fn probe(&mut self, cluster: usize, frame: &Frame, reason: &str) -> PlannedActions {
        self.pending_probe = Some(Probe { cluster, frame_before: frame.clone() });
        PlannedActions::new(vec![self.click_on(cluster)], reason)
    }

    /// Recolours a tile that has a colour whose successor is still unknown.
    fn probe_next_colour(&mut self, frame: &Frame) -> Option<PlannedActions> {
        if self.next_colour.len() > MAX_CYCLE_LENGTH || self.has_model() {
            return None;
        }
        let has_known_successor =
            |&tile: &usize| self.next_colour.contains_key(&self.colour_of(tile, frame));
        let (&cluster, _) =
            self.effects.iter().find(|(_, tiles)| !tiles.iter().all(has_known_successor))?;
        Some(self.probe(cluster, frame, "Find the next colour."))
    }

    /// Plans the clicks for the next goal that can be reached, and discards the goals before it.
    fn pursue_next_goal(&mut self, cycle: &[u8], frame: &Frame) -> Option<PlannedActions> {
        let tiles: BTreeSet<usize> = self.effects.values().flatten().copied().collect();
        let tiles: Vec<usize> = tiles.into_iter().collect();
        if self.goals.is_none() {
            self.goals = Some(self.guess_goals(&tiles, cycle, frame));
        }

        self.goal_to_retry = None;
        while let Some(goal) = self.goals.as_mut()?.pop() {
            if let Some(plan) = self.plan_to_reach(&goal, &tiles, cycle, frame) {
                if !self.next_plan_is_retry {
                    self.goal_to_retry = Some(goal);
                }
                self.next_plan_is_retry = false;
                return Some(plan);
            }
        }
        None
    }

    fn click_on(&self, cluster: usize) -> Action {
        Action::click(self.clusters[cluster].centre())
    }

    fn colour_of(&self, cluster: usize, frame: &Frame) -> u8 {
        frame.pixels()[self.clusters[cluster].pixels[0]]
    }

    /// Records a probe's effect. Returns false if the effect contradicts an earlier probe, or if
    /// the click did more than recolour clusters.
    fn learn(&mut self, probe: &Probe, after: &Frame) -> bool {
        let before = &probe.frame_before;
        let mut recoloured = Vec::new();
        let mut explained_pixels = 0;
        for (index, cluster) in self.clusters.iter().enumerate() {
            let old = self.colour_of(index, before);
            let new = self.colour_of(index, after);
            if old != new && cluster.pixels.iter().all(|&pixel| after.pixels()[pixel] == new) {
                let expected = *self.next_colour.entry(old).or_insert(new);
                if new != expected {
                    return false;
                }
                explained_pixels += cluster.pixels.len();
                recoloured.push(index);
            }
        }

        let changed_pixels =
            before.pixels().iter().zip(after.pixels()).filter(|(old, new)| old != new).count();
        let matches_earlier_probe =
            self.effects.get(&probe.cluster).is_none_or(|earlier| *earlier == recoloured);
        if !recoloured.is_empty() {
            self.effects.insert(probe.cluster, recoloured);
        }
        changed_pixels <= explained_pixels + MAX_UNEXPLAINED_PIXELS && matches_earlier_probe
    }

    /// The colours in the order that clicks produce them, if they form a cycle of a supported
    /// length.
    fn colour_cycle(&self) -> Option<Vec<u8>> {
        let length = self.next_colour.len();
        if !CYCLE_LENGTHS.contains(&length) {
            return None;
        }
        let first = *self.next_colour.keys().next()?;
        let mut colours = successors(Some(first), |colour| self.next_colour.get(colour).copied());
        let cycle: Vec<u8> = colours.by_ref().take(length).collect();
        let returns_to_start = colours.next() == Some(first);
        returns_to_start.then_some(cycle)
    }

    /// The boards that might win the level, with the likeliest last.
    fn guess_goals(&self, tiles: &[usize], cycle: &[u8], frame: &Frame) -> Vec<Goal> {
        let fixed = (0..self.clusters.len()).filter(|cluster| !tiles.contains(cluster));
        let board = Board {
            tiles: tiles.iter().map(|&tile| &self.clusters[tile]).collect(),
            fixed: fixed.map(|cluster| &self.clusters[cluster]).collect(),
            cycle,
        };

        let mut single_colours = board.single_colour_goals();
        single_colours.sort_by_cached_key(|goal| {
            let plan = self.plan_to_reach(goal, tiles, cycle, frame);
            Reverse(plan.map(|plan| plan.actions.len()))
        });
        [board.mark_goals(), single_colours, board.copy_goals()].concat()
    }

    /// The clicks that turn the board into `goal`. `None` if there are no such clicks, or if the
    /// board already matches the goal.
    fn plan_to_reach(
        &self,
        goal: &Goal,
        tiles: &[usize],
        cycle: &[u8],
        frame: &Frame,
    ) -> Option<PlannedActions> {
        // The right-hand side: how far each tile must advance through the cycle.
        let position_in_cycle = |colour: u8| cycle.iter().position(|&other| other == colour);
        let mut advances = Vec::new();
        for (&tile, &wanted_colour) in tiles.iter().zip(&goal.colours) {
            let wanted = position_in_cycle(wanted_colour)?;
            let current = position_in_cycle(self.colour_of(tile, frame))?;
            advances.push((wanted + cycle.len() - current) % cycle.len());
        }

        // One column for each click, with a 1 for each tile that the click advances.
        let columns: Vec<Vec<usize>> = self
            .effects
            .values()
            .map(|effect| tiles.iter().map(|tile| usize::from(effect.contains(tile))).collect())
            .collect();
        let click_counts = solve(&columns, &advances, cycle.len())?;

        let mut actions = Vec::new();
        for (&cluster, count) in self.effects.keys().zip(click_counts) {
            actions.extend(repeat_n(self.click_on(cluster), count));
        }
        (!actions.is_empty()).then(|| PlannedActions::new(actions, &goal.description))
    }
}
