//! The states of one level, and the actions that are known to lead from one state to another.
//! States are numbered in the order in which they are found.

use std::collections::HashMap;

use crate::games::{Action, Frame};

/// Once an action's result has changed this many times, the result must depend on hidden state, and
/// routes avoid the action.
const MAX_SURPRISES: u8 = 4;

#[derive(Default)]
pub(crate) struct Graph {
    state_by_frame: HashMap<Frame, usize>,
    /// The edges that leave each state.
    edges: Vec<Vec<Edge>>,
    /// The state to which a reset leads.
    pub(crate) start: usize,
}

struct Edge {
    action: Action,
    to: usize,
    /// How often the action has led to a different state than the time before.
    surprises: u8,
}

/// An action, with the state in which it is taken.
#[derive(Clone, Copy)]
pub(crate) struct RouteStep {
    pub(crate) from: usize,
    pub(crate) action: Action,
}

/// The shortest routes from one state to all others.
pub(crate) struct Routes {
    /// Each reachable state with its distance in actions, nearest first.
    pub(crate) reachable: Vec<(usize, usize)>,
    /// For each state, the last step of the route to it.
    last_steps: Vec<Option<RouteStep>>,
}

impl Graph {
    /// Returns the number of the frame's state, and whether the state is new.
    pub(crate) fn find_or_add(&mut self, frame: &Frame) -> (usize, bool) {
        let next_number = self.edges.len();
        let state = *self.state_by_frame.entry(frame.clone()).or_insert(next_number);
        let is_new = state == next_number;
        if is_new {
            self.edges.push(Vec::new());
        }
        (state, is_new)
    }

    /// Records where an action leads, replacing any earlier result. An action that has never left
    /// its state gets no edge.
    pub(crate) fn connect(&mut self, from: usize, action: Action, to: usize) {
        let edges = &mut self.edges[from];
        match edges.iter_mut().find(|edge| edge.action == action) {
            Some(edge) if edge.to != to => {
                edge.to = to;
                edge.surprises = edge.surprises.saturating_add(1);
            }
            None if to != from => edges.push(Edge { action, to, surprises: 0 }),
            _ => {}
        }
    }

    /// A breadth-first search, in which `reachable` is also the queue.
    pub(crate) fn routes_from(&self, origin: usize) -> Routes {
        let mut reachable = vec![(origin, 0)];
        let mut last_steps = vec![None; self.edges.len()];
        let mut expanded = 0;
        while let Some(&(state, distance)) = reachable.get(expanded) {
            for edge in self.edges[state].iter().filter(|edge| edge.surprises < MAX_SURPRISES) {
                if edge.to != origin && last_steps[edge.to].is_none() {
                    last_steps[edge.to] = Some(RouteStep { from: state, action: edge.action });
                    reachable.push((edge.to, distance + 1));
                }
            }
            expanded += 1;
        }
        Routes { reachable, last_steps }
    }
}

impl Routes {
    pub(crate) fn route_to(&self, destination: usize) -> Vec<RouteStep> {
        let mut route = Vec::new();
        let mut state = destination;
        while let Some(step) = self.last_steps[state] {
            route.push(step);
            state = step.from;
        }
        route.reverse();
        route
    }
}
