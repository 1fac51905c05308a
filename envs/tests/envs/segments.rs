//! Episodes of several segments: summaries and personas under random budgets, with an agent that does
//! as it is asked.

use arc_rollout::{Env, EnvBuilder, EnvStart, EpisodeLoop, Outcome, Persona};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

const PROMPT: &str = "Read.";

/// An environment whose tool always has more to read.
#[derive(Clone, Copy)]
struct EndlessText {
    words_per_call: usize,
}

impl EnvBuilder for EndlessText {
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

impl Env for EndlessText {
    fn reset(&mut self) -> Result<Conversation> {
        let messages = vec![Message::User(PROMPT.into())];
        Ok(Conversation { messages, ..Conversation::default() })
    }

    fn call(&mut self, _: &ToolCall) -> Result<ToolResult> {
        Ok(ToolResult { content: "word ".repeat(self.words_per_call), is_error: false })
    }

    fn finish(self: Box<Self>, _: &[Segment], _: Ending) -> Result<Outcome> {
        Ok(Outcome::default())
    }
}

/// A policy that calls the tool until it is told to stop.
struct ObedientReader;

impl Policy for ObedientReader {
    fn concurrency(&self) -> usize {
        1
    }

    fn start(&self, _: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(Box::new(Self))
    }
}

impl Agent for ObedientReader {
    fn reply(&mut self, segment: &Segment, _: usize) -> Result<Reply> {
        // Each demand for an answer, a summary or a report starts with "Your".
        let is_told_to_stop = match segment.conversation.messages.last() {
            Some(Message::Tool(result)) => result.content.contains("Your "),
            _ => false,
        };
        let turn = if is_told_to_stop {
            Turn { content: "Words.".into(), ..Turn::default() }
        } else {
            Turn { calls: vec![tool_call("read", json!({}))], ..Turn::default() }
        };
        Ok(Reply::Written { turn, was_cut: false })
    }
}

/// Checks the limits on one context, on the whole episode, and on the number of calls.
fn assert_within_budget(episode: &Trajectory, episodes: &EpisodeLoop, seed: u64) {
    let prompt = Segment::new(PROMPT.into(), Vec::new(), episodes.format).unwrap();
    // The prompt counts only once, although every segment repeats it.
    let mut total_tokens = prompt.tokens.len();
    for segment in &episode.segments {
        assert!(segment.tokens.len() <= episodes.budget.max_tokens, "seed {seed}");
        total_tokens += segment.tokens.len() - prompt.tokens.len();
    }
    assert!(total_tokens <= episodes.segmenting.episode_tokens.unwrap(), "seed {seed}");

    let whole = Conversation::joined(&stored_segments(episode));
    let is_successful_call =
        |message: &&Message| matches!(message, Message::Tool(result) if !result.is_error);
    let calls = whole.messages.iter().filter(is_successful_call).count();
    assert!(calls <= episodes.budget.max_calls.unwrap_or(usize::MAX), "seed {seed}");
}

/// Each segment's conversation, as it is read back from the episode's trace.
fn stored_segments(episode: &Trajectory) -> Vec<Conversation> {
    let trace = episode.to_trace();
    let mut conversations = trace.earlier_segments().unwrap();
    conversations.push(trace);
    conversations
}

#[test]
#[ignore = "needs ../shared"]
fn an_obedient_agent_always_answers_within_the_budget_and_each_segment_is_its_sft_rendering() {
    let runner = runner(0);
    let names = json!(["analyst", "validator", "implementer", "tester"]);
    let personas: Vec<Persona> = serde_json::from_value(names).unwrap();

    let mut most_segments = 0;
    for seed in 0..60 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let context_tokens = random.random_range(500..900);
        let task = EndlessText { words_per_call: random.random_range(30..1200) };
        let episode_tokens = random.random_range(2400..5000);
        let max_calls = (seed % 3 == 0).then_some(random.random_range(1..9));
        let persona_count = random.random_range(0..=4);

        let mut episodes = runner.episodes();
        episodes.budget = Budget { max_tokens: context_tokens, answer_tokens: 120, max_calls };
        episodes.segmenting.episode_tokens = Some(episode_tokens);
        episodes.segmenting.personas = &personas[..persona_count];
        let episode = episodes.play(&ObedientReader, EpisodeSpec::new(&task, &[])).unwrap();

        assert_eq!(episode.ending, Ending::Answered, "seed {seed}");
        assert!(episode.segments.len() >= persona_count, "seed {seed}");
        assert_within_budget(&episode, &episodes, seed);

        let stored = stored_segments(&episode);
        assert_eq!(stored.len(), episode.segments.len());
        for (conversation, segment) in stored.iter().zip(&episode.segments) {
            assert_renders_as_played(runner.format, conversation, segment);
        }
        most_segments = most_segments.max(stored.len());
    }
    assert!(most_segments > 5);
}
