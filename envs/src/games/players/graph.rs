//! The states of one level, and the actions that are known to lead from one to another.

use std::collections::HashMap;

use crate::games::{Action, Frame};

/// An action that has led to so many different states in turn depends on something hidden, and
/// no route relies on it.
const MOST_SURPRISES: u8 = 4;

#[derive(Default)]
pub(crate) struct Graph {
    ids: HashMap<Frame, usize>,
    edges: Vec<Vec<Edge>>,
    /// Where a reset leads.
    pub(crate) start: usize,
}

struct Edge {
    action: Action,
    to: usize,
    surprises: u8,
}

/// The shortest routes from one state.
pub(crate) struct Routes {
    /// Each state that can be reached, with its distance, the nearest first.
    pub(crate) reached: Vec<(usize, usize)>,
    arrivals: Vec<Option<(usize, Action)>>,
}

impl Graph {
    /// A frame's number, and whether it is new.
    pub(crate) fn state(&mut self, frame: &Frame) -> (usize, bool) {
        let count = self.edges.len();
        let id = *self.ids.entry(frame.clone()).or_insert(count);
        self.edges.resize_with(self.ids.len(), Vec::new);
        (id, id == count)
    }

    pub(crate) fn connect(&mut self, from: usize, action: Action, to: usize) {
        let edges = &mut self.edges[from];
        match edges.iter_mut().find(|edge| edge.action == action) {
            Some(edge) if edge.to != to => {
                (edge.to, edge.surprises) = (to, edge.surprises.saturating_add(1));
            }
            None if to != from => edges.push(Edge { action, to, surprises: 0 }),
            _ => {}
        }
    }

    pub(crate) fn routes(&self, from: usize) -> Routes {
        let (mut reached, mut arrivals) = (vec![(from, 0)], vec![None; self.edges.len()]);
        let mut done = 0;
        while let Some(&(state, distance)) = reached.get(done) {
            let known = self.edges[state].iter().filter(|edge| edge.surprises < MOST_SURPRISES);
            for &Edge { action, to, .. } in known {
                if to != from && arrivals[to].is_none() {
                    arrivals[to] = Some((state, action));
                    reached.push((to, distance + 1));
                }
            }
            done += 1;
        }
        Routes { reached, arrivals }
    }
}

impl Routes {
    /// Each action, after the state in which it is taken.
    pub(crate) fn to(&self, state: usize) -> Vec<(usize, Action)> {
        let steps = std::iter::successors(self.arrivals[state], |(from, _)| self.arrivals[*from]);
        let mut route: Vec<_> = steps.collect();
        route.reverse();
        route
    }
}
