//! Admission control: decides when an episode may start, and on which sampler. A *sampler* is one
//! rank of the built-in sampler, or one server.
//!
//! Decoding is quickest with a full KV cache, so an episode is not given room for the longest
//! possible context. It is admitted if the tokens that a sampler's episodes hold, and are likely to
//! need, fit that sampler's cache. The forecast can be wrong. A sampler then pauses its youngest
//! episodes, so a mistake costs time and never an episode.
//!
//! A group's episodes go to one sampler, where they share their prompt, as long as that sampler has
//! slots for them.

mod lengths;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use self::lengths::{Forecast, Growing, LengthHistory};
use crate::cancellation::{CancellationToken, Cancelled, POLL_INTERVAL};

/// The forecast peak may exceed a cache by this factor. A cache is seldom at its peak, and to
/// compute a paused episode's tokens again costs far less than to decode with room to spare.
const OVERCOMMIT: f64 = 1.1;

/// What one sampler can hold.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The most episodes at once.
    pub slots: usize,
    /// The size of the KV cache, or `usize::MAX` if it is not known.
    pub tokens: usize,
}

/// The group of an episode that asks to be admitted. A group's episodes ask one after another.
#[derive(Clone, Copy, Debug)]
pub struct GroupHint {
    /// Tells the group from all others that are under way.
    pub key: (u64, u64),
    pub size: usize,
    /// The most episodes of all groups that the job plays at once. If they are few, a group is
    /// divided among samplers that would otherwise be idle.
    pub job_episodes: usize,
}

pub struct Admission {
    state: Mutex<State>,
    /// Signalled when a sampler may have gained room.
    changed: Condvar,
}

struct State {
    samplers: Vec<SamplerState>,
    history: LengthHistory,
    /// The number of episodes that have been admitted.
    admitted: u64,
    /// The group that was admitted last, while some of its episodes have still to arrive.
    arriving: Option<ArrivingGroup>,
}

struct SamplerState {
    capacity: Capacity,
    /// The episode in each slot.
    occupants: Vec<Option<Occupant>>,
    /// A count of the sampler's decoding steps. A turn reports its tokens only when it ends. But each
    /// step adds a token to every running turn, so the turns that end tell how far the others are.
    clock: usize,
    is_down: bool,
}

#[derive(Clone, Copy)]
struct Occupant {
    /// Equal for the episodes that were admitted together, and so share their prompt.
    cohort: u64,
    /// The context as of its last report. `None` before its first turn.
    context: Option<Growing>,
    /// The sampler's clock when the running turn began. `None` between turns.
    turn_began: Option<usize>,
}

struct ArrivingGroup {
    key: (u64, u64),
    sampler: usize,
    cohort: u64,
    /// How many more of its episodes the sampler expects.
    expected: usize,
}

/// An admitted episode's place. Dropping the seat frees the place.
pub struct Seat {
    admission: Arc<Admission>,
    pub sampler: usize,
    /// The slot's number on its sampler.
    pub slot: usize,
    /// The number of episodes that were admitted before this one.
    pub order: u64,
}

impl Admission {
    /// `max_tokens` is the length of the longest possible context.
    pub fn new(capacities: impl IntoIterator<Item = Capacity>, max_tokens: usize) -> Arc<Self> {
        let empty = |capacity: Capacity| SamplerState {
            capacity,
            occupants: vec![None; capacity.slots],
            clock: 0,
            is_down: false,
        };
        let state = State {
            samplers: capacities.into_iter().map(empty).collect(),
            history: LengthHistory::new(max_tokens),
            admitted: 0,
            arriving: None,
        };
        Arc::new(Self { state: Mutex::new(state), changed: Condvar::new() })
    }

    /// The number of slots on all samplers together.
    pub fn slots(&self) -> usize {
        self.state.lock().samplers.iter().map(|sampler| sampler.capacity.slots).sum()
    }

    /// A sampler that is down gets an episode only if no other has room.
    pub fn set_down(&self, sampler: usize, is_down: bool) {
        self.state.lock().samplers[sampler].is_down = is_down;
    }

    /// Waits until a sampler has room for the episode.
    pub fn admit(
        self: &Arc<Self>,
        group: Option<GroupHint>,
        cancellation: &CancellationToken,
    ) -> Result<Seat, Cancelled> {
        let mut state = self.state.lock();
        loop {
            if let Some(seat) = self.seat_in(&mut state, group) {
                return Ok(seat);
            }
            cancellation.check()?;
            self.changed.wait_for(&mut state, POLL_INTERVAL);
        }
    }

    /// As [`Admission::admit`], but returns `None` in place of waiting.
    pub fn try_admit(self: &Arc<Self>, group: Option<GroupHint>) -> Option<Seat> {
        self.seat_in(&mut self.state.lock(), group)
    }

    fn seat_in(self: &Arc<Self>, state: &mut State, group: Option<GroupHint>) -> Option<Seat> {
        let order = state.admitted;
        let (sampler, cohort) = match state.join_arriving(group) {
            Some(place) => place,
            None => (state.place_cohort(group)?, order),
        };

        let occupants = &mut state.samplers[sampler].occupants;
        let slot = occupants.iter().position(Option::is_none)?;
        occupants[slot] = Some(Occupant { cohort, context: None, turn_began: None });
        state.admitted += 1;
        Some(Seat { admission: Arc::clone(self), sampler, slot, order })
    }
}

impl State {
    /// The sampler and the cohort of the episode's group, if that sampler expects the episode.
    fn join_arriving(&mut self, group: Option<GroupHint>) -> Option<(usize, u64)> {
        let arriving = self.arriving.as_mut()?;
        let sampler = &self.samplers[arriving.sampler];
        let is_expected = group?.key == arriving.key && arriving.expected > 0;
        if !is_expected || sampler.free_slots() == 0 {
            return None;
        }
        arriving.expected -= 1;
        Some((arriving.sampler, arriving.cohort))
    }

    /// Chooses the sampler for an episode, and for those of its group that will follow it.
    fn place_cohort(&mut self, group: Option<GroupHint>) -> Option<usize> {
        let size = group.map_or(1, |group| {
            group.size.min(group.job_episodes.div_ceil(self.samplers.len())).max(1)
        });
        let running = self.samplers.iter().flat_map(SamplerState::contexts);
        let forecast = self.history.forecast(running.filter_map(|(_, context)| context));
        let newcomer = Growing { prompt_tokens: self.history.typical_prompt(), grown_tokens: 0 };

        let mut offers = Vec::new();
        for (index, sampler) in self.samplers.iter().enumerate() {
            let seats = size.min(sampler.free_slots());
            let load = sampler.load_with(seats, newcomer, &forecast);
            // An empty sampler takes even a group that is too large for it.
            let is_empty = sampler.free_slots() == sampler.capacity.slots;
            if seats > 0 && (load <= OVERCOMMIT || is_empty) {
                offers.push(Offer { sampler: index, is_down: sampler.is_down, seats, load });
            }
        }

        let Offer { sampler, seats, .. } = offers.into_iter().min_by(Offer::better_first)?;
        if let Some(GroupHint { key, .. }) = group {
            let cohort = self.admitted;
            self.arriving = Some(ArrivingGroup { key, sampler, cohort, expected: seats - 1 });
        }
        Some(sampler)
    }
}

/// What one sampler could do for a group.
struct Offer {
    sampler: usize,
    is_down: bool,
    /// How many of the group's episodes the sampler has slots for.
    seats: usize,
    /// The forecast peak with those episodes, as a share of the cache.
    load: f64,
}

impl Offer {
    fn better_first(&self, other: &Self) -> std::cmp::Ordering {
        let by_health = self.is_down.cmp(&other.is_down);
        by_health.then(other.seats.cmp(&self.seats)).then(self.load.total_cmp(&other.load))
    }
}

impl SamplerState {
    fn free_slots(&self) -> usize {
        self.occupants.iter().filter(|occupant| occupant.is_none()).count()
    }

    /// Each episode's cohort, and its context as it probably is now.
    fn contexts(&self) -> impl Iterator<Item = (u64, Option<Growing>)> {
        self.occupants.iter().flatten().map(|occupant| {
            let unreported = occupant.turn_began.map_or(0, |began| self.clock - began);
            let with_turn = |context: Growing| Growing {
                grown_tokens: context.grown_tokens + unreported,
                ..context
            };
            (occupant.cohort, occupant.context.map(with_turn))
        })
    }

    /// The forecast peak as a share of the cache, with `count` more episodes like `newcomer`.
    fn load_with(&self, count: usize, newcomer: Growing, forecast: &Forecast) -> f64 {
        let mut by_cohort = BTreeMap::<u64, Vec<Growing>>::new();
        for (cohort, context) in self.contexts() {
            by_cohort.entry(cohort).or_default().push(context.unwrap_or(newcomer));
        }
        let mut groups: Vec<Vec<Growing>> = by_cohort.into_values().collect();
        groups.push(vec![newcomer; count]);
        forecast.peak_tokens(&groups) / self.capacity.tokens as f64
    }
}

impl Seat {
    /// Reports that the sampler is asked to continue a context of this length.
    pub fn begin_turn(&self, context_tokens: usize) {
        let mut state = self.admission.state.lock();
        let SamplerState { occupants, clock, .. } = &mut state.samplers[self.sampler];
        let Some(occupant) = &mut occupants[self.slot] else { return };

        let prompt_tokens = occupant.context.map_or(context_tokens, |known| known.prompt_tokens);
        let grown_tokens = context_tokens.saturating_sub(prompt_tokens);
        occupant.context = Some(Growing { prompt_tokens, grown_tokens });
        occupant.turn_began = Some(*clock);
    }

    /// Reports how many tokens the sampler has added in the turn.
    pub fn end_turn(&self, sampled_tokens: usize) {
        let mut state = self.admission.state.lock();
        let SamplerState { occupants, clock, .. } = &mut state.samplers[self.sampler];
        if let Some(Occupant { context: Some(context), turn_began, .. }) = &mut occupants[self.slot]
            && let Some(began) = turn_began.take()
        {
            context.grown_tokens += sampled_tokens;
            *clock = (*clock).max(began + sampled_tokens);
        }
        self.admission.changed.notify_all();
    }

    /// Reports that the context has ended. The episode's next turn, if it has one, begins another.
    pub fn end_context(&self) {
        let State { samplers, history, .. } = &mut *self.admission.state.lock();
        let occupant = samplers[self.sampler].occupants[self.slot].as_mut();
        if let Some(context) = occupant.and_then(|occupant| occupant.context.take()) {
            history.add_ended(context);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.end_context();
        self.admission.state.lock().samplers[self.sampler].occupants[self.slot] = None;
        self.admission.changed.notify_all();
    }
}
