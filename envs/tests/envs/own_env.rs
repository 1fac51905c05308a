//! An environment without grids or a sandbox, in one file: add two numbers with a calculator.

use arc_data::traces::{Conversation, ToolResult};
use arc_rollout::{Env, EnvBuilder, EnvStart, Outcome};
use serde_json::{Value, json};

use super::*;

#[derive(Clone, Copy)]
struct Sum(u64, u64);

impl EnvBuilder for Sum {
    fn id(&self) -> &str {
        "sum"
    }

    fn build(&self, _: EnvStart) -> Box<dyn Env + '_> {
        Box::new(*self)
    }

    fn to_json(&self) -> Value {
        json!([self.0, self.1])
    }
}

impl Env for Sum {
    fn reset(&mut self) -> Result<Conversation> {
        let messages = vec![Message::User(format!("What is {} + {}?", self.0, self.1))];
        let tools = vec![json!({"type": "function", "function": {"name": "add"}})];
        Ok(Conversation { messages, tools, ..Conversation::default() })
    }

    fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        let sum: u64 = call.arguments.values().filter_map(Value::as_u64).sum();
        Ok(ToolResult { content: sum.to_string(), is_error: false })
    }

    fn reply(&mut self, text: &str) -> Result<Option<String>> {
        Ok(text.parse::<u64>().is_err().then(|| "Only the number, please.".to_owned()))
    }

    fn finish(self: Box<Self>, segments: &[Segment], _: Ending) -> Result<Outcome> {
        let answer = segments[0].conversation.answer().and_then(|turn| turn.content.parse().ok());
        let reward = Some(f64::from(answer == Some(self.0 + self.1)));
        Ok(Outcome { reward, ..Outcome::default() })
    }
}

#[test]
fn any_environment_is_played_and_masked_as_its_sft_rendering() {
    let Some(runner) = runner(2000) else { return };
    let arguments = json!({"a": 19, "b": 23}).as_object().unwrap().clone();
    let call = Turn { calls: vec![ToolCall { name: "add".into(), arguments }], ..Turn::default() };
    for (answer, expected) in [("42", 1.0), ("41", 0.0)] {
        let call = runner.format.turn(&call).unwrap().ids().to_vec();
        let turns = vec![call, ids(&runner, "", "It is done.", &[]), ids(&runner, "", answer, &[])];
        let (script, task) = (Script { turns, ..Script::default() }, Sum(19, 23));
        let episode = runner.episodes().play(&script, EpisodeSpec::new(&task, &[])).unwrap();
        assert_eq!((episode.ending, reward(&episode)), (Ending::Answered, expected));
        assert_eq!(results(&episode), ["42"]);

        let Segment { conversation, tokens, .. } = episode.last();
        assert_eq!(conversation.messages[4], Message::User("Only the number, please.".into()));
        let mut rendered = runner.format.render(conversation).unwrap();
        rendered.truncate(rendered.len() - 1);
        assert_eq!(tokens.ids(), rendered.ids());
        assert!(tokens.trained().eq(rendered.trained()));
    }
}
