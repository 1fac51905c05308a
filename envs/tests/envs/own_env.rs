//! An environment without grids or a sandbox, in one file: add two numbers with a calculator.

use arc_rollout::{Env, EnvBuilder, EnvStart, Outcome};

use super::*;

#[derive(Clone, Copy)]
struct Sum {
    left: u64,
    right: u64,
}

impl EnvBuilder for Sum {
    fn id(&self) -> &str {
        "sum"
    }

    fn build(&self, _: EnvStart) -> Box<dyn Env + '_> {
        Box::new(*self)
    }

    fn to_json(&self) -> Value {
        json!([self.left, self.right])
    }
}

impl Env for Sum {
    fn reset(&mut self) -> Result<Conversation> {
        let messages = vec![Message::User(format!("What is {} + {}?", self.left, self.right))];
        let tools = vec![json!({"type": "function", "function": {"name": "add"}})];
        Ok(Conversation { messages, tools, ..Conversation::default() })
    }

    fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        let sum: u64 = call.arguments.values().filter_map(Value::as_u64).sum();
        Ok(ToolResult { content: sum.to_string(), is_error: false })
    }

    fn reply(&mut self, text: &str) -> Result<Option<String>> {
        let is_number = text.parse::<u64>().is_ok();
        Ok(if is_number { None } else { Some("Only the number, please.".to_owned()) })
    }

    fn finish(self: Box<Self>, segments: &[Segment], _: Ending) -> Result<Outcome> {
        let answer = segments[0].conversation.answer().and_then(|turn| turn.content.parse().ok());
        let is_right = answer == Some(self.left + self.right);
        Ok(Outcome { reward: Some(f64::from(is_right)), ..Outcome::default() })
    }
}

#[test]
#[ignore = "needs ../shared"]
fn any_environment_is_played_and_masked_as_its_sft_rendering() {
    let runner = runner(2000);
    let task = Sum { left: 19, right: 23 };

    for (answer, expected_reward) in [("42", 1.0), ("41", 0.0)] {
        let script = Script::new(&[
            calling_turn(&runner, &[tool_call("add", json!({"a": 19, "b": 23}))]),
            text_turn(&runner, "It is done."),
            text_turn(&runner, answer),
        ]);
        let episode = runner.episodes().play(&script, EpisodeSpec::new(&task, &[])).unwrap();
        assert_eq!(episode.ending, Ending::Answered);
        assert_eq!(reward(&episode), expected_reward);
        assert_eq!(results(&episode), ["42"]);

        let segment = episode.last();
        let reminder = Message::User("Only the number, please.".into());
        assert_eq!(segment.conversation.messages[4], reminder);
        assert_renders_as_played(runner.format, &segment.conversation, segment);
    }
}
