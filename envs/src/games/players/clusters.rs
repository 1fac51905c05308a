//! Solves a level of a click game in a model of its board, where clicks recolour whole clusters.
//!
//! Each cluster is clicked once, which shows what it toggles. Clicks then add up modulo the number
//! of colours, so the set that gives any board is the solution of linear equations. The goal is not
//! known, and the solver tries its guesses in turn.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::games::players::goals::{Board, Goal};
use crate::games::players::modular::solve;
use crate::games::players::player::Plan;
use crate::games::{Action, Frame, Object, PIXELS, find_objects};

const MOST_CLUSTERS: usize = 128;
/// Pixels that may change apart from whole clusters, as those of a counter do.
const NOISE: usize = 16;

pub(crate) struct ClusterSolver {
    clusters: Vec<Object>,
    unprobed: Vec<usize>,
    /// The cluster that was clicked last, and the frame before.
    probe: Option<(usize, Frame)>,
    /// The clusters that a click on each recolours, for those that do something.
    effects: BTreeMap<usize, Vec<usize>>,
    next_colour: BTreeMap<u8, u8>,
    /// Those still to try, the next one last. `None` until the model is whole.
    goals: Option<Vec<Goal>>,
    /// That of the last plan, unless it was its second try.
    pursued: Option<Goal>,
    is_retry: bool,
}

impl ClusterSolver {
    pub(crate) fn new(frame: &Frame) -> Self {
        let mut clusters = find_objects(frame, |_| false);
        clusters.retain(|each| each.pixels.len() <= PIXELS / 8 && each.pixels.len() > 1);
        // Tiles come in numbers, and are larger than the details on them.
        let size = |each: &Object| (each.width, each.height);
        let area = |own: &Object| {
            own.pixels.len() * clusters.iter().filter(|each| size(each) == size(own)).count()
        };
        let mut unprobed = Vec::from_iter(0..clusters.len());
        unprobed.sort_by_cached_key(|&place| Reverse(area(&clusters[place])));
        unprobed.truncate(MOST_CLUSTERS);
        unprobed.reverse();
        let (probe, effects, next_colour, goals, pursued) = Default::default();
        Self { clusters, unprobed, probe, effects, next_colour, goals, pursued, is_retry: false }
    }

    /// The last click has lost the level, and says nothing of the model. Its goal gets another try,
    /// as the level may have run out of actions.
    pub(crate) fn lose(&mut self) {
        (self.probe, self.is_retry) = (None, self.pursued.is_some());
        self.goals.iter_mut().for_each(|goals| goals.extend(self.pursued.take()));
    }

    /// `None` once the model has failed, or every goal has.
    pub(crate) fn plan(&mut self, frame: &Frame) -> Option<Plan> {
        if let Some((clicked, before)) = self.probe.take() {
            self.learn(clicked, &before, frame)?;
        }
        if let Some(cluster) = self.unprobed.pop() {
            return Some(self.click(cluster, frame, "See what this one toggles."));
        }
        let Some(cycle) = self.cycle() else {
            let is_possible = self.next_colour.keys().len() <= 5 && self.goals.is_none();
            let known = |&at: &usize| self.next_colour.contains_key(&self.colour(at, frame));
            let (&cluster, _) =
                self.effects.iter().find(|(_, effect)| !effect.iter().all(known))?;
            return is_possible.then(|| self.click(cluster, frame, "Find the next colour."));
        };
        let tiles = Vec::from_iter(BTreeSet::from_iter(self.effects.values().flatten().copied()));
        let mut goals =
            self.goals.take().unwrap_or_else(|| self.guess_goals(&tiles, &cycle, frame));
        let with_plan = |goal| Some((self.reach(&goal, &tiles, &cycle, frame)?, goal));
        let (plan, goal) = std::iter::from_fn(|| goals.pop()).find_map(with_plan).unzip();
        (self.goals, self.pursued) =
            (Some(goals), goal.filter(|_| !std::mem::take(&mut self.is_retry)));
        plan
    }

    /// Whether its clicks did what the model allows, whatever came of its goals.
    pub(crate) fn has_model(&self) -> bool {
        self.goals.is_some()
    }

    fn click(&mut self, cluster: usize, frame: &Frame, reason: &str) -> Plan {
        self.probe = Some((cluster, frame.clone()));
        Plan::new(vec![Action::click(self.clusters[cluster].centre())], reason)
    }

    fn colour(&self, cluster: usize, frame: &Frame) -> u8 {
        frame.pixels()[self.clusters[cluster].pixels[0]]
    }

    /// `None` if the click did what the model cannot.
    fn learn(&mut self, clicked: usize, before: &Frame, after: &Frame) -> Option<()> {
        let (mut effect, mut explained) = (Vec::new(), 0);
        for (place, cluster) in self.clusters.iter().enumerate() {
            let (old, new) = (self.colour(place, before), self.colour(place, after));
            if old != new && cluster.pixels.iter().all(|&at| after.pixels()[at] == new) {
                (*self.next_colour.entry(old).or_insert(new) == new).then_some(())?;
                explained += cluster.pixels.len();
                effect.push(place);
            }
        }
        let changed = before.pixels().iter().zip(after.pixels()).filter(|(a, b)| a != b).count();
        let is_as_before = self.effects.get(&clicked).is_none_or(|earlier| *earlier == effect);
        if !effect.is_empty() {
            self.effects.insert(clicked, effect);
        }
        (changed <= explained + NOISE && is_as_before).then_some(())
    }

    /// The colours in the order that clicks give them, if all form one cycle of a prime length.
    fn cycle(&self) -> Option<Vec<u8>> {
        let (&first, length) = (self.next_colour.keys().next()?, self.next_colour.len());
        let colours =
            std::iter::successors(Some(first), |colour| self.next_colour.get(colour).copied());
        let mut cycle: Vec<u8> = colours.take(length + 1).collect();
        (cycle.len() > length && cycle.pop() == Some(first) && [2, 3, 5].contains(&length))
            .then_some(cycle)
    }

    /// The likeliest last.
    fn guess_goals(&self, tiles: &[usize], cycle: &[u8], frame: &Frame) -> Vec<Goal> {
        let fixed = self.clusters.iter().enumerate().filter(|(place, _)| !tiles.contains(place));
        let fixed = fixed.map(|(_, cluster)| cluster).collect();
        let board =
            Board { tiles: tiles.iter().map(|&tile| &self.clusters[tile]).collect(), fixed, cycle };
        let mut plain = board.plain();
        let clicks =
            |goal: &Goal| self.reach(goal, tiles, cycle, frame).map(|plan| plan.actions.len());
        plain.sort_by_cached_key(|goal| Reverse(clicks(goal)));
        [board.by_marks(), plain, board.copies()].concat()
    }

    /// `None` if it is the board already, or no clicks give it.
    fn reach(&self, goal: &Goal, tiles: &[usize], cycle: &[u8], frame: &Frame) -> Option<Plan> {
        let place = |colour: u8| cycle.iter().position(|each| *each == colour);
        let lacks = |(&tile, &wanted): (&usize, &u8)| {
            Some((place(wanted)? + cycle.len() - place(self.colour(tile, frame))?) % cycle.len())
        };
        let target: Vec<usize> =
            tiles.iter().zip(&goal.colours).map(lacks).collect::<Option<_>>()?;
        let column =
            |effect: &Vec<usize>| tiles.iter().map(|tile| effect.contains(tile).into()).collect();
        let counts =
            solve(&Vec::from_iter(self.effects.values().map(column)), &target, cycle.len())?;
        let clicks =
            self.effects.keys().map(|&cluster| Action::click(self.clusters[cluster].centre()));
        let actions: Vec<_> =
            clicks.zip(counts).flat_map(|(click, count)| vec![click; count]).collect();
        (!actions.is_empty()).then(|| Plan::new(actions, &goal.name))
    }
}
