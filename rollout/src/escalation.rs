use anyhow::Result;

use crate::env::Env;
use crate::policy::{Agent, EpisodeStart, Policy, Reply};
use crate::segment::Segment;

/// One policy explores. If the budget has to demand the answer, another gives it.
pub struct Escalation<'a> {
    pub first: &'a dyn Policy,
    /// Sees all that the first has thought and found.
    pub second: &'a dyn Policy,
}

impl Policy for Escalation<'_> {
    fn concurrency(&self) -> usize {
        self.first.concurrency()
    }

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(Box::new(Relay([self.first.start(episode)?, self.second.start(episode)?])))
    }
}

struct Relay<'a>([Box<dyn Agent + 'a>; 2]);

impl Agent for Relay<'_> {
    fn observe(&mut self, env: &mut dyn Env, segment: &Segment) -> Result<()> {
        self.0.iter_mut().try_for_each(|agent| agent.observe(env, segment))
    }

    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        self.0[usize::from(segment.is_forced)].reply(segment, max_tokens)
    }

    fn next_segment(&mut self) {
        self.0.iter_mut().for_each(|agent| agent.next_segment());
    }
}
