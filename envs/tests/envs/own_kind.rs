//! A whole kind of task in one file: spell a word backwards.
//!
//! The kind brings its prompt and its reward. The config's system prompt and template are added by
//! [`LoadedEnv`], as for the built-in kinds.

use std::path::Path;
use std::sync::Arc;

use arc_data::puzzles::Catalog;
use arc_envs::{
    EnvConfig, EnvKind, EnvResources, EnvSettings, LoadedEnv, ROW_KEY, Task, TaskKind, TaskReading,
    TaskSettings, TaskSource,
};
use arc_rollout::{Env, EnvBuilder, EnvStart, Outcome};

use super::*;

/// The `source` of an entry of `tasks` is a list of words, separated by commas.
struct Reversals;

impl TaskKind for Reversals {
    fn name(&self) -> &'static str {
        "reversals"
    }

    fn description(&self) -> &'static str {
        "Words to spell backwards."
    }

    fn read(&self, source: &TaskSource, _: TaskReading) -> Result<Vec<Arc<dyn Task>>> {
        let mut tasks: Vec<Arc<dyn Task>> = Vec::new();
        for (number, word) in source.source.split(',').enumerate() {
            tasks.push(Arc::new(Reversal { id: format!("word-{number}"), word: word.to_owned() }));
        }
        Ok(tasks)
    }

    fn reward_name(&self, _: TaskSettings) -> Option<&'static str> {
        Some("reversed")
    }
}

/// One task. It has no state, so it can also be its own builder and its own environment.
#[derive(Clone, Debug)]
struct Reversal {
    id: String,
    word: String,
}

impl Task for Reversal {
    fn id(&self) -> &str {
        &self.id
    }

    fn renamed(&self, id: String) -> Arc<dyn Task> {
        Arc::new(Self { id, ..self.clone() })
    }

    fn to_json(&self) -> Value {
        json!({"word": self.word, "letters": self.word.len()})
    }

    fn prompt(&self, _: TaskSettings) -> Vec<Message> {
        vec![Message::User(format!("Spell {} backwards.", self.word))]
    }

    fn environment<'a>(&self, _: EnvResources<'a>) -> Result<Box<dyn EnvBuilder + 'a>> {
        Ok(Box::new(self.clone()))
    }

    fn overlap_key(&self) -> Option<String> {
        Some(self.word.clone())
    }
}

impl EnvBuilder for Reversal {
    fn id(&self) -> &str {
        &self.id
    }

    fn build(&self, _: EnvStart) -> Box<dyn Env + '_> {
        Box::new(self.clone())
    }

    fn to_json(&self) -> Value {
        Task::to_json(self)
    }
}

impl Env for Reversal {
    /// The prompt comes from [`Task::prompt`].
    fn reset(&mut self) -> Result<Conversation> {
        Ok(Conversation::default())
    }

    fn call(&mut self, _: &ToolCall) -> Result<ToolResult> {
        unreachable!("the environment offers no tools")
    }

    fn finish(self: Box<Self>, segments: &[Segment], _: Ending) -> Result<Outcome> {
        let reversed: String = self.word.chars().rev().collect();
        let answer = segments[0].conversation.answer();
        let is_right = answer.is_some_and(|turn| turn.content == reversed);
        Ok(Outcome { reward: Some(f64::from(is_right)), ..Outcome::default() })
    }
}

fn load_env() -> LoadedEnv {
    let settings = EnvSettings {
        kind: EnvKind(&Reversals),
        system: Some("Reply with one word.".to_owned()),
        template: Some("{{prompt}} It has {{letters}} letters.".to_owned()),
        ..EnvSettings::default()
    };
    assert_eq!(settings.conflict("env"), None);

    // The config names no code of the user's, so Python is never started.
    let config = EnvConfig::new(None, settings, &Harness::default());
    LoadedEnv::load(config, Path::new("python3"), &CANCELLATION, Arc::new(drop)).unwrap()
}

#[test]
#[ignore = "needs ../shared"]
fn a_new_kind_of_task_is_played_with_the_configs_system_prompt_and_template() {
    let runner = runner(2000);
    let env = load_env();
    let reading = TaskReading { catalog: &Catalog::default(), needs_answers: true };
    let tasks = env.config.kind().read(&TaskSource::from("cat,stone"), reading).unwrap();
    let builder = env.builder(Arc::clone(&tasks[1]), None, None).unwrap();

    let expected_prompt = [
        Message::System("Reply with one word.".to_owned()),
        Message::User("Spell stone backwards. It has 5 letters.".to_owned()),
    ];
    assert_eq!(env.opening(&*tasks[1]).unwrap().messages, expected_prompt);

    for (answer, expected_reward) in [("enots", 1.0), ("notes", 0.0)] {
        let script = Script::new(&[text_turn(&runner, answer)]);
        let episode = runner.episodes().play(&script, EpisodeSpec::new(&*builder, &[])).unwrap();

        let conversation = &episode.last().conversation;
        assert_eq!(conversation.messages[..2], expected_prompt);
        assert!(conversation.tools.is_empty());
        assert_eq!(conversation.metadata["task_id"], "word-1");
        assert_eq!(conversation.metadata[ROW_KEY], "stone");
        assert_eq!(conversation.metadata["harness"]["kind"], "reversals");

        assert_eq!(reward(&episode), expected_reward);
        assert_eq!(episode.outcome.reward_parts["reversed"], expected_reward);
        assert_eq!(episode.outcome.is_solved(), expected_reward == 1.0);
    }
}
