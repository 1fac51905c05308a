//! Episodes in each family's chat format, with nudges, summaries and turns that are cut off.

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

/// Its tool repeats a text, and its user asks for more unless the answer is "Done.".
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
        let (text, times) = (call.arguments["text"].as_str(), call.arguments["times"].as_u64());
        Ok(ToolResult { content: text.unwrap().repeat(times.unwrap() as usize), is_error: false })
    }

    fn reply(&mut self, text: &str) -> Result<Option<String>> {
        Ok((text != "Done.").then(|| "Go on.".to_owned()))
    }

    fn finish(self: Box<Self>, _: &[Segment], _: Ending) -> Result<Outcome> {
        Ok(Outcome::default())
    }
}

/// Replies by a function, and keeps every context that it was given.
struct Player<F> {
    reply: Mutex<F>,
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

/// Also checks that each context which the player was given starts its segment.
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

/// `room` is what the budget leaves after the prompt.
fn episodes(format: &ChatFormat, room: usize) -> EpisodeLoop<'_> {
    let prompt = Segment::open(Echo.reset().unwrap(), format).unwrap().tokens.len();
    let budget = Budget { max_tokens: prompt + room, answer_tokens: 100, max_calls: None };
    EpisodeLoop::new(format, budget, &CANCELLATION)
}

/// Its text spells a number, so only the schema says that it is a string.
fn echoes(times: usize, calls: usize) -> Turn {
    let arguments = Map::from_iter([("text".into(), "7".into()), ("times".into(), times.into())]);
    Turn { calls: vec![ToolCall { name: "echo".into(), arguments }; calls], ..Turn::default() }
}

fn says(content: &str) -> Turn {
    Turn { content: content.into(), ..Turn::default() }
}

fn sampled(ids: &[u32], max_tokens: usize) -> Reply {
    let ids = ids[..ids.len().min(max_tokens)].to_vec();
    Reply::Sampled { logprobs: vec![-1.0; ids.len()], ids }
}

#[test]
fn ids_only_grow_and_each_segment_is_its_sft_rendering() {
    for format in &*FORMATS {
        let (family, mut texts, mut cut) = (format.family(), String::new(), 0);
        for seed in 0..20 {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let mut episodes = episodes(format, random.random_range(700..1100));
            episodes.segmenting.episode_tokens = Some(episodes.budget.max_tokens + 1200);
            let episode = play_echo(episodes, |segment, max_tokens| {
                let last =
                    format.decode(&segment.tokens.ids()[segment.tokens.len().saturating_sub(90)..]);
                let mut turn = match random.random_range(0..20) {
                    _ if segment.is_forced || last.contains("keep their state") => says("Done."),
                    0 => says(&"7".repeat(2000)),
                    1..5 => says("Not yet."),
                    _ => echoes(random.random_range(1..400), random.random_range(1..3)),
                };
                turn.reasoning = if random.random() { "Hm.".into() } else { String::new() };
                match seed % 2 {
                    0 => sampled(
                        format.next_turn(&segment.conversation, &turn).unwrap().ids(),
                        max_tokens,
                    ),
                    _ => Reply::Written { turn, was_cut: false },
                }
            });
            for Segment { conversation, tokens, .. } in &episode.segments {
                assert!(tokens.len() <= episodes.budget.max_tokens);
                let mut rendered = format.render(conversation).unwrap();
                let mut played = tokens.clone();
                if !format.stop_ids().contains(tokens.ids().last().unwrap()) {
                    // The text of a turn that was cut off renders as a whole turn.
                    played.truncate(tokens.spans().last().unwrap().1.start);
                    assert_eq!(episode.ending, Ending::OutOfTokens);
                    cut += 1;
                }
                rendered.truncate(played.len());
                assert_eq!(played.ids(), rendered.ids(), "{family}, seed {seed}");
                assert!(played.trained().eq(rendered.trained()), "{family}, seed {seed}");
                texts += &format.decode(tokens.ids());
            }
        }
        for event in ["Go on.", "bytes left out", "summary of your work", "final answer now"] {
            assert!(texts.contains(event), "{family} never met {event:?}");
        }
        assert!(cut > 0, "{family}");
    }
}

#[test]
fn any_stop_token_finishes_a_sampled_turn() {
    for format in &*FORMATS {
        for stop in format.stop_ids() {
            let mut turns = [echoes(3, 1), says("Done.")].into_iter();
            let episode = play_echo(episodes(format, 1000), |segment, max_tokens| {
                let turn = turns.next().unwrap_or(says("Done."));
                let mut ids =
                    format.next_turn(&segment.conversation, &turn).unwrap().ids().to_vec();
                if !turn.calls.is_empty() {
                    *ids.last_mut().unwrap() = *stop;
                }
                sampled(&ids, max_tokens)
            });
            assert_eq!((episode.ending, results(&episode)), (Ending::Answered, vec!["777"]));
        }
    }
}

#[test]
fn a_written_turn_that_is_cut_after_the_first_of_its_calls_runs_none() {
    let harmony = FORMATS.iter().find(|format| format.family() == ChatFamily::Harmony).unwrap();
    // `Echo` panics if it runs one of these.
    let mut turn = echoes(1, 1);
    turn.calls[0].arguments.clear();
    let mut episodes = episodes(harmony, harmony.turn(&turn).unwrap().len());
    episodes.budget.answer_tokens = 1;
    turn.calls.push(turn.calls[0].clone());
    let episode = play_echo(episodes, |_, _| Reply::Written { turn: turn.clone(), was_cut: false });
    assert_eq!(harmony.decode(episode.last().completion_ids()).matches("<|call|>").count(), 1);
    assert!(harmony.stop_ids().contains(episode.last().tokens.ids().last().unwrap()));
    assert_eq!(episode.ending, Ending::OutOfTokens);
}
