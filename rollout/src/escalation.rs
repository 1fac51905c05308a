use anyhow::Result;

use crate::batch::Game;
use crate::policy::{Agent, Policy, Reply, Segment};

/// One policy explores. If the budget has to demand the answer, another gives it.
pub struct Escalation<'a> {
    /// Plays until then.
    pub first: &'a dyn Policy,
    /// Sees all that the first has thought and found.
    pub second: &'a dyn Policy,
}

impl Policy for Escalation<'_> {
    fn concurrency(&self) -> usize {
        self.first.concurrency()
    }

    fn begin<'a>(&'a self, game: &Game<'a>) -> Result<Box<dyn Agent + 'a>> {
        Ok(Box::new(Relay([self.first.begin(game)?, self.second.begin(game)?])))
    }
}

struct Relay<'a>([Box<dyn Agent + 'a>; 2]);

impl Agent for Relay<'_> {
    fn reply(&mut self, transcript: &Segment, max_tokens: usize) -> Result<Reply> {
        self.0[usize::from(transcript.is_forced)].reply(transcript, max_tokens)
    }
}
