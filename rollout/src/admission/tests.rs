use std::sync::Arc;

use super::{Admission, Capacity, GroupHint, Seat};
use crate::cancellation::CancellationToken;

const MAX_TOKENS: usize = 6400;

fn samplers(count: usize, slots: usize, tokens: usize) -> Arc<Admission> {
    Admission::new(vec![Capacity { slots, tokens }; count], MAX_TOKENS)
}

/// Plays a thousand episodes one after another, each of which grows by `tokens`.
fn teach_length(admission: &Arc<Admission>, tokens: usize) {
    for _ in 0..1000 {
        let seat = admission.try_admit(None).unwrap();
        seat.begin_turn(0);
        seat.end_turn(tokens);
    }
}

fn admit_while_there_is_room(admission: &Arc<Admission>) -> Vec<Seat> {
    std::iter::from_fn(|| admission.try_admit(None)).collect()
}

fn admit_group(admission: &Arc<Admission>, number: u64, job_episodes: usize) -> Vec<Seat> {
    let group = GroupHint { key: (1, number), size: 4, job_episodes };
    (0..4).map(|_| admission.try_admit(Some(group)).unwrap()).collect()
}

fn samplers_of(seats: &[Seat]) -> Vec<usize> {
    seats.iter().map(|seat| seat.sampler).collect()
}

#[test]
fn a_cache_takes_as_many_episodes_as_their_usual_length_allows() {
    // The cache has room for two episodes of the greatest length. It may be a tenth overcommitted.
    for (length, expected) in [(6300, 2), (2000, 7), (500, 28)] {
        let admission = samplers(1, 64, 2 * MAX_TOKENS);
        teach_length(&admission, length);
        assert_eq!(admit_while_there_is_room(&admission).len(), expected, "{length}");
    }
}

#[test]
fn the_slots_limit_a_cache_of_unknown_size() {
    assert_eq!(admit_while_there_is_room(&samplers(3, 5, usize::MAX)).len(), 15);
}

#[test]
fn a_turn_that_ends_shows_how_far_the_running_turns_have_come() {
    let admission = samplers(1, 64, 4000);
    teach_length(&admission, 2000);
    let seats = admit_while_there_is_room(&admission);
    assert_eq!(seats.len(), 2);

    // Both are now near their end, although only one says so. They will be gone before a new
    // episode is long, and the three together peak at 2 * 2,000 + 200 tokens.
    seats.iter().for_each(|seat| seat.begin_turn(0));
    seats[0].end_turn(1800);
    assert!(admission.try_admit(None).is_some());
}

#[test]
fn a_group_stays_on_one_sampler_and_the_next_takes_the_emptiest() {
    let admission = samplers(2, 64, usize::MAX);
    let groups: Vec<_> = (0..3).map(|number| admit_group(&admission, number, 128)).collect();
    let places: Vec<_> = groups.iter().map(|seats| samplers_of(seats)).collect();
    assert_eq!(places, [[0; 4], [1; 4], [0; 4]]);
}

#[test]
fn a_group_is_divided_if_it_would_leave_samplers_idle_or_lacks_slots() {
    let only_group = admit_group(&samplers(2, 64, usize::MAX), 0, 4);
    assert_eq!(samplers_of(&only_group), [0, 0, 1, 1]);

    let on_small_samplers = admit_group(&samplers(2, 3, usize::MAX), 0, 128);
    assert_eq!(samplers_of(&on_small_samplers), [0, 0, 0, 1]);
}

#[test]
fn an_empty_sampler_takes_a_group_that_overflows_it() {
    let admission = samplers(1, 64, MAX_TOKENS);
    teach_length(&admission, 6300);
    assert_eq!(admit_group(&admission, 0, 128).len(), 4);
}

#[test]
fn a_sampler_that_is_down_is_the_last_resort() {
    let admission = samplers(2, 2, usize::MAX);
    admission.set_down(0, true);
    assert_eq!(samplers_of(&admit_while_there_is_room(&admission)), [1, 1, 0, 0]);
}

#[test]
fn a_waiting_episode_gets_the_seat_that_is_freed_unless_the_job_is_cancelled() {
    let admission = samplers(1, 1, usize::MAX);
    let cancellation = CancellationToken::default();
    let first = admission.try_admit(None).unwrap();

    let second = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| admission.admit(None, &cancellation));
        drop(first);
        waiting.join().unwrap().unwrap()
    });
    assert_eq!(second.order, 1);

    cancellation.cancel(None);
    assert!(admission.admit(None, &cancellation).is_err());
}
