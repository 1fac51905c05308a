//! Escalation: a second policy, usually a stronger one, gives the answers that the budget has to demand.

use anyhow::Result;

use crate::env::Env;
use crate::policy::{Agent, EpisodeStart, Policy, Reply};
use crate::segment::Segment;

/// A policy in which `first` takes every turn until the answer is demanded, and `second` after that.
pub struct Escalation<'a> {
    pub first: &'a dyn Policy,
    /// Sees the whole context, with the reasoning and the tool results of `first`.
    pub second: &'a dyn Policy,
}

impl Policy for Escalation<'_> {
    fn concurrency(&self) -> usize {
        self.first.concurrency()
    }

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        let first = self.first.start(episode)?;
        let second = self.second.start(episode)?;
        Ok(Box::new(EscalatingAgent { first, second }))
    }
}

struct EscalatingAgent<'a> {
    first: Box<dyn Agent + 'a>,
    second: Box<dyn Agent + 'a>,
}

impl Agent for EscalatingAgent<'_> {
    fn observe(&mut self, env: &mut dyn Env, segment: &Segment) -> Result<()> {
        self.first.observe(env, segment)?;
        self.second.observe(env, segment)
    }

    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let agent = if segment.is_forced { &mut self.second } else { &mut self.first };
        agent.reply(segment, max_tokens)
    }

    fn next_segment(&mut self) {
        self.first.next_segment();
        self.second.next_segment();
    }
}
