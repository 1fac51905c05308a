//! Holds episodes back until their group is whole, for rewards that compare a group's episodes.

use std::collections::HashMap;

use super::queue::{RewardGroup, Ticket};
use crate::trajectory::Trajectory;

/// An episode that has been played, and awaits its reward.
pub(super) struct Unscored<'a> {
    pub(super) ticket: Box<dyn Ticket + 'a>,
    pub(super) episode: Trajectory,
}

/// The groups of which some episodes, but not all, have been played.
#[derive(Default)]
pub(super) struct OpenGroups<'a>(HashMap<(u64, u64), OpenGroup<'a>>);

#[derive(Default)]
struct OpenGroup<'a> {
    played: usize,
    unscored: Vec<Unscored<'a>>,
}

impl<'a> OpenGroups<'a> {
    /// Counts one more episode of a group as played, and keeps it if it is `unscored`. After the
    /// group's last episode, returns all that await their rewards, in the group's order.
    pub(super) fn add(
        &mut self,
        group: Option<RewardGroup>,
        unscored: Option<Unscored<'a>>,
    ) -> Vec<Unscored<'a>> {
        let Some(group) = group else { return unscored.into_iter().collect() };
        let open = self.0.entry(group.key).or_default();
        open.played += 1;
        open.unscored.extend(unscored);
        if open.played < group.size {
            return Vec::new();
        }

        let mut whole = self.0.remove(&group.key).unwrap_or_default().unscored;
        whole.sort_by_key(|unscored| unscored.ticket.group().map(|group| group.position));
        whole
    }
}
