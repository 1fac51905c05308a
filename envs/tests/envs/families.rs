//! Plays episodes in the chat format of each model family, with user replies, summaries and turns
//! that are cut off.

use std::path::Path;
use std::sync::Mutex;

use arc_data::traces::{Conversation, ToolResult};
use arc_masking::{ChatFamily, Tokens};
use arc_rollout::{Env, EnvBuilder, EnvStart, EpisodeLoop, Outcome};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::*;

static FORMATS: LazyLock<[ChatFormat; 6]> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("episode-families");
    arc_testkit::family_tokenizers(&folder);
    ["qwen3", "qwen3.5", "qwen2.5", "llama3", "harmony", "gemma4"]
        .map(|name| ChatFormat::open(&folder.join(name), None).unwrap())
});

/// An environment whose tool repeats a text, and whose user asks for more until the answer is
/// "Done.".
#[derive(Clone, Copy)]
struct Echo;

impl EnvBuilder for Echo {
    fn id(&self) -> &str {
        "echo"
    }

    fn build(&self, _: EnvStart) -> Box<dyn Env + '_> {
        Box::new(Self)
    }

    fn to_json(&self) -> Value {
        Value::Null
    }
}

impl Env for Echo {
    fn reset(&mut self) -> Result<Conversation> {
        let properties = json!({"text": {"type": "string"}, "times": {"type": "integer"}});
        let parameters = json!({"type": "object", "properties": properties});
        let tools = vec![json!({"function": {"name": "echo", "parameters": parameters}})];
        Ok(Conversation {
            messages: vec![Message::User("Go.".into())],
            tools,
            ..Conversation::default()
        })
    }

    fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        let text = call.arguments["text"].as_str().unwrap();
        let times = call.arguments["times"].as_u64().unwrap();
        Ok(ToolResult { content: text.repeat(times as usize), is_error: false })
    }

    fn reply(&mut self, text: &str) -> Result<Option<String>> {
        Ok((text != "Done.").then(|| "Go on.".to_owned()))
    }

    fn finish(self: Box<Self>, _: &[Segment], _: Ending) -> Result<Outcome> {
        Ok(Outcome::default())
    }
}

/// A policy that gets its replies from a closure, and records every context that it is given.
struct Player<F> {
    reply: Mutex<F>,
    /// For each segment, the tokens that came before each reply.
    contexts: Mutex<Vec<Vec<Tokens>>>,
}

impl<F: FnMut(&Segment, usize) -> Reply + Send> Policy for Player<F> {
    fn concurrency(&self) -> usize {
        1
    }

    fn start(&self, _: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(Box::new(self))
    }
}

impl<F: FnMut(&Segment, usize) -> Reply> Agent for &Player<F> {
    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        self.contexts.lock().unwrap().last_mut().unwrap().push(segment.tokens.clone());
        Ok(self.reply.lock().unwrap()(segment, max_tokens))
    }

    fn next_segment(&mut self) {
        self.contexts.lock().unwrap().push(Vec::new());
    }
}

/// Plays one episode of [`Echo`], and checks that each context is a prefix of its segment's final
/// tokens.
fn play_echo(
    episodes: EpisodeLoop,
    reply: impl FnMut(&Segment, usize) -> Reply + Send,
) -> Trajectory {
    let player = Player { reply: Mutex::new(reply), contexts: Mutex::new(vec![Vec::new()]) };
    let episode = episodes.play(&player, EpisodeSpec::new(&Echo, &[])).unwrap();
    for (segment, contexts) in episode.segments.iter().zip(player.contexts.into_inner().unwrap()) {
        assert!(contexts.iter().all(|context| segment.tokens.ids().starts_with(context.ids())));
    }
    episode
}

/// An episode loop whose budget leaves `room` tokens after the prompt.
fn episode_loop(format: &ChatFormat, room: usize) -> EpisodeLoop<'_> {
    let prompt_tokens = Segment::open(Echo.reset().unwrap(), format).unwrap().tokens.len();
    let budget = Budget { max_tokens: prompt_tokens + room, answer_tokens: 100, max_calls: None };
    EpisodeLoop::new(format, budget, &CANCELLATION)
}

/// A turn with `calls` calls of the tool. The text to repeat is "7", so only the tool's schema can
/// tell a parser that the argument is a string.
fn echo_turn(times: usize, calls: usize) -> Turn {
    let arguments = Map::from_iter([("text".into(), "7".into()), ("times".into(), times.into())]);
    Turn { calls: vec![ToolCall { name: "echo".into(), arguments }; calls], ..Turn::default() }
}

fn text_turn(content: &str) -> Turn {
    Turn { content: content.into(), ..Turn::default() }
}

/// The reply of a sampler that produces `ids`, and stops at `max_tokens`.
fn sampled(ids: &[u32], max_tokens: usize) -> Reply {
    let ids = ids[..ids.len().min(max_tokens)].to_vec();
    Reply::Sampled { logprobs: vec![-1.0; ids.len()], ids }
}

/// Mostly tool calls, sometimes a short text, and rarely a text that is too long for the budget.
fn random_turn(format: &ChatFormat, segment: &Segment, rng: &mut ChaCha8Rng) -> Turn {
    let ids = segment.tokens.ids();
    let recent_text = format.decode(&ids[ids.len().saturating_sub(90)..]);
    let is_asked_for_summary = recent_text.contains("keep their state");

    let mut turn = match rng.random_range(0..20) {
        _ if segment.is_forced || is_asked_for_summary => text_turn("Done."),
        0 => text_turn(&"7".repeat(2000)),
        1..5 => text_turn("Not yet."),
        _ => echo_turn(rng.random_range(1..400), rng.random_range(1..3)),
    };
    turn.reasoning = if rng.random() { "Hm.".into() } else { String::new() };
    turn
}

#[test]
fn token_ids_are_only_appended_and_each_segment_equals_its_sft_rendering() {
    for format in &*FORMATS {
        let family = format.family();
        let mut all_text = String::new();
        let mut cut_segments = 0;

        for seed in 0..20 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let mut episodes = episode_loop(format, rng.random_range(700..1100));
            episodes.segmenting.episode_tokens = Some(episodes.budget.max_tokens + 1200);
            let replies_with_token_ids = seed % 2 == 0;
            let episode = play_echo(episodes, |segment, max_tokens| {
                let turn = random_turn(format, segment, &mut rng);
                if replies_with_token_ids {
                    let tokens = format.next_turn(&segment.conversation, &turn).unwrap();
                    sampled(tokens.ids(), max_tokens)
                } else {
                    Reply::Written { turn, was_cut: false }
                }
            });

            for Segment { conversation, tokens, .. } in &episode.segments {
                assert!(tokens.len() <= episodes.budget.max_tokens);
                let mut rendered = format.render(conversation).unwrap();
                let mut played = tokens.clone();
                let was_cut_off = !format.stop_ids().contains(tokens.ids().last().unwrap());
                if was_cut_off {
                    // Rendering would close the unfinished turn, so that turn is not compared.
                    played.truncate(tokens.spans().last().unwrap().1.start);
                    assert_eq!(episode.ending, Ending::OutOfTokens);
                    cut_segments += 1;
                }
                rendered.truncate(played.len());
                assert_eq!(played.ids(), rendered.ids(), "{family}, seed {seed}");
                assert!(played.trained().eq(rendered.trained()), "{family}, seed {seed}");
                all_text += &format.decode(tokens.ids());
            }
        }

        // The random episodes must have covered each special case.
        for event in ["Go on.", "bytes left out", "summary of your work", "final answer now"] {
            assert!(all_text.contains(event), "{family} never met {event:?}");
        }
        assert!(cut_segments > 0, "{family}");
    }
}

#[test]
fn any_stop_token_finishes_a_sampled_turn() {
    for format in &*FORMATS {
        for stop_id in format.stop_ids() {
            let mut turns = [echo_turn(3, 1), text_turn("Done.")].into_iter();
            let episode = play_echo(episode_loop(format, 1000), |segment, max_tokens| {
                let turn = turns.next().unwrap_or(text_turn("Done."));
                let tokens = format.next_turn(&segment.conversation, &turn).unwrap();
                let mut ids = tokens.ids().to_vec();
                if !turn.calls.is_empty() {
                    *ids.last_mut().unwrap() = *stop_id;
                }
                sampled(&ids, max_tokens)
            });

            assert_eq!(episode.ending, Ending::Answered);
            assert_eq!(results(&episode), ["777"]);
        }
    }
}

#[test]
fn a_written_turn_that_is_cut_off_after_its_first_call_runs_no_call() {
    let harmony = FORMATS.iter().find(|format| format.family() == ChatFamily::Harmony).unwrap();
    // The call has no arguments, so `Echo` panics if it is run.
    let mut turn = echo_turn(1, 1);
    turn.calls[0].arguments.clear();
    // The budget has room for one call, and the turn then gets a second.
    let mut episodes = episode_loop(harmony, harmony.turn(&turn).unwrap().len());
    episodes.budget.answer_tokens = 1;
    turn.calls.push(turn.calls[0].clone());

    let episode = play_echo(episodes, |_, _| Reply::Written { turn: turn.clone(), was_cut: false });

    let segment = episode.last();
    assert_eq!(harmony.decode(segment.completion_ids()).matches("<|call|>").count(), 1);
    assert!(harmony.stop_ids().contains(segment.tokens.ids().last().unwrap()));
    assert_eq!(episode.ending, Ending::OutOfTokens);
}
