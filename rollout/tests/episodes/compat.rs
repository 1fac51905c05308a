//! A policy and a caller that were written before there was an `Env`.
#![expect(deprecated, reason = "these names are under test")]

use arc_rollout::{Environment, Game, Player};

use super::*;

struct OldPolicy(Vec<Vec<u32>>);

impl Policy for OldPolicy {
    fn concurrency(&self) -> usize {
        1
    }

    fn begin<'a>(&'a self, game: &Game<'a>) -> Result<Box<dyn Player + 'a>> {
        assert_eq!((game.task_id, game.puzzle), ("flip", &task().puzzle));
        Ok(Box::new(Reading(self.0.iter())))
    }
}

#[test]
fn the_old_names_play_the_same_episode() {
    let Some(environment): Option<Environment> = runner(2000) else { return };
    let turns = vec![ids(&environment, "", "", &["1"]), ids(&environment, "", FLIP, &[])];
    let (task, new) = (task(), play(&environment, &turns));
    let old = environment.play(&OldPolicy(turns), &Game::new("flip", &task.puzzle, &[])).unwrap();
    assert_eq!(old.attempt.reward(&task.answers), 1.0);
    assert_eq!(old.to_record(Some(1.0)), new.to_record());
}
