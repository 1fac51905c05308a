//! Summaries and personas under random budgets, with an agent that does as it is asked.

use arc_data::traces::{Conversation, ToolResult};
use arc_rollout::{Env, EnvBuilder, EnvStart, Outcome, Persona};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::*;

/// Its tool says so many words. As a policy, it calls that until it is told to stop.
#[derive(Clone, Copy)]
struct Endless(usize);

impl EnvBuilder for Endless {
    fn id(&self) -> &str {
        "endless"
    }

    fn build(&self, _: EnvStart) -> Box<dyn Env + '_> {
        Box::new(*self)
    }

    fn to_json(&self) -> Value {
        Value::Null
    }
}

impl Env for Endless {
    fn reset(&mut self) -> Result<Conversation> {
        Ok(Conversation {
            messages: vec![Message::User("Read.".into())],
            ..Conversation::default()
        })
    }

    fn call(&mut self, _: &ToolCall) -> Result<ToolResult> {
        Ok(ToolResult { content: "word ".repeat(self.0), is_error: false })
    }

    fn finish(self: Box<Self>, _: &[Segment], _: Ending) -> Result<Outcome> {
        Ok(Outcome::default())
    }
}

impl Policy for Endless {
    fn concurrency(&self) -> usize {
        1
    }

    fn start(&self, _: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(Box::new(*self))
    }
}

impl Agent for Endless {
    fn reply(&mut self, segment: &Segment, _: usize) -> Result<Reply> {
        let is_told = matches!(segment.conversation.messages.last(), Some(Message::Tool(result)) if result.content.contains("Your "));
        let turn = match is_told {
            true => Turn { content: "Words.".into(), ..Turn::default() },
            false => Turn {
                calls: vec![ToolCall { name: "read".into(), arguments: Map::new() }],
                ..Turn::default()
            },
        };
        Ok(Reply::Written { turn, was_cut: false })
    }
}

#[test]
fn an_obedient_agent_always_answers_within_the_budget_and_each_segment_is_its_sft_rendering() {
    let Some(runner) = runner(0) else { return };
    let names = json!(["analyst", "validator", "implementer", "tester"]);
    let (personas, mut most): (Vec<Persona>, _) = (serde_json::from_value(names).unwrap(), 0);
    for seed in 0..60 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let (context, task) =
            (random.random_range(500..900), Endless(random.random_range(30..1200)));
        let (mut episodes, whole) = (runner.episodes(), random.random_range(2400..5000));
        let max_calls = (seed % 3 == 0).then_some(random.random_range(1..9));
        episodes.budget = Budget { max_tokens: context, answer_tokens: 120, max_calls };
        episodes.segmenting.episode_tokens = Some(whole);
        episodes.segmenting.personas = &personas[..random.random_range(0..=4)];
        let episode = episodes.play(&task, EpisodeSpec::new(&task, &[])).unwrap();
        assert_eq!(episode.ending, Ending::Answered, "seed {seed}");

        let prompt = Segment::new("Read.".into(), Vec::new(), runner.format).unwrap().tokens.len();
        let spent: usize = episode.segments.iter().map(|each| each.tokens.len() - prompt).sum();
        assert!(
            prompt + spent <= whole && episode.segments.len() >= episodes.segmenting.personas.len()
        );
        let trace = episode.to_trace();
        let stored = [trace.earlier_segments().unwrap(), vec![trace]].concat();
        assert_eq!(stored.len(), episode.segments.len());
        for (Segment { tokens, .. }, stored) in episode.segments.iter().zip(&stored) {
            let mut rendered = runner.format.render(stored).unwrap();
            rendered.truncate(rendered.len() - 1);
            assert!(tokens.len() <= context && tokens.ids() == rendered.ids(), "seed {seed}");
            assert!(tokens.trained().eq(rendered.trained()));
        }
        let messages = Conversation::joined(&stored).messages;
        let calls = messages
            .iter()
            .filter(|each| matches!(each, Message::Tool(result) if !result.is_error));
        assert!(calls.count() <= max_calls.unwrap_or(usize::MAX));
        most = most.max(stored.len());
    }
    assert!(most > 5);
}
