//! A conversation alternates between context, which ends with the assistant's header, and a
//! turn, which ends with a stop token. The two are encoded apart, as they are in an episode,
//! so no token can be partly trained and each turn extends the last.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use arc_data::files::{bad_input, read_json};
use arc_data::traces::{Conversation, Message, SAMPLED_TURNS, Turn};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::families::{Qwen3, Syntax, TurnContext};
use crate::family::ChatFamily;
use crate::parse::Parsed;
use crate::tokens::{Role, Tokens};
use crate::vocabulary::{Builder, Vocabulary};

const MOST_STOPS: usize = 4;

pub struct ChatFormat {
    vocabulary: Arc<Vocabulary>,
    syntax: Box<dyn Syntax>,
    stop_ids: Vec<u32>,
    template: String,
    warnings: Vec<String>,
}

impl ChatFormat {
    /// Qwen3's format with the folder's `tokenizer.json`, whatever its template says.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        Self::new(Arc::new(Vocabulary::load(&path)?), Box::new(Qwen3)).map_err(|_| {
            let message = format!("{} has no <|im_start|> and <|im_end|> tokens", path.display());
            bad_input(message, "use a ChatML model, such as Qwen3 or SmolLM2-Instruct")
        })
    }

    /// The error is a control token that the vocabulary lacks.
    pub(crate) fn new(
        vocabulary: Arc<Vocabulary>,
        syntax: Box<dyn Syntax>,
    ) -> Result<Self, &'static str> {
        if let Some(tag) = syntax.markers().iter().find(|tag| vocabulary.control(tag).is_none()) {
            return Err(tag);
        }
        let stop_ids = syntax.stops().iter().filter_map(|tag| vocabulary.control(tag)).collect();
        Ok(Self { stop_ids, template: syntax.template(), vocabulary, syntax, warnings: Vec::new() })
    }

    /// Also ends a turn at each control token that ends transformers' `generate`.
    pub(crate) fn with_end_tokens_of(mut self, folder: &Path) -> Result<Self> {
        let path = folder.join("generation_config.json");
        let config: Value = if path.exists() { read_json(&path)? } else { Value::Null };
        let listed = &config["eos_token_id"];
        let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
        for id in listed.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()) {
            // A marker, such as Harmony's `<|end|>`, has its own meaning within a turn.
            let is_marker =
                self.syntax.markers().iter().any(|tag| self.vocabulary.control(tag) == Some(id));
            if self.vocabulary.is_special(id) && !is_marker && !self.stop_ids.contains(&id) {
                self.stop_ids.push(id);
            }
        }
        if self.stop_ids.len() > MOST_STOPS {
            let message =
                format!("with {}, more than {MOST_STOPS} tokens end a turn", path.display());
            return Err(bad_input(
                message,
                "remove some from `eos_token_id`, in a copy of the model",
            ));
        }
        Ok(self)
    }

    pub(crate) fn with_warning(mut self, warning: Option<String>) -> Self {
        self.warnings.extend(warning);
        self
    }

    pub fn family(&self) -> ChatFamily {
        self.syntax.family()
    }

    /// Where this format departs from the model's own template. They are for the user to read.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// This format as a Jinja template, for transformers and the inference servers.
    pub fn template(&self) -> &str {
        &self.template
    }

    /// How transformers parses a turn of this format.
    pub fn response_template(&self) -> serde_json::Value {
        crate::response_template::response_template(self.family())
    }

    /// The usual end of a turn, which is the first of [`Self::stop_ids`].
    pub fn stop_id(&self) -> u32 {
        self.stop_ids[0]
    }

    /// Every token that ends a sampled turn. There are at most four.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    /// One more than the highest id that rendering can give.
    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary.size()
    }

    /// A whole conversation. It ends as the template's does, in some families with a newline. A turn
    /// that the student sampled keeps its ids, as long as they still spell it.
    pub fn render(&self, conversation: &Conversation) -> Result<Tokens> {
        let sampled = conversation.metadata.get(SAMPLED_TURNS).unwrap_or(&Value::Null);
        let tokens =
            self.render_with(&conversation.messages, &conversation.tools, false, sampled)?;
        Ok(tokens.with_given_turns(conversation.given_turns()))
    }

    /// Records in a conversation which of its turns were sampled otherwise than they would be written.
    pub fn record_sampled_turns(
        &self,
        conversation: &mut Conversation,
        tokens: &Tokens,
    ) -> Result<()> {
        let turns = |tokens: &Tokens| -> Vec<Vec<u32>> {
            let pairs: Vec<_> = tokens.ids().iter().zip(tokens.trained()).collect();
            let runs = pairs.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1);
            runs.map(|run| run.iter().map(|(id, _)| **id).collect()).collect()
        };
        let written = turns(&self.render(conversation)?);
        let pairs = (conversation.given_turns()..).zip(turns(tokens).into_iter().zip(written));
        let differing = pairs.filter(|(_, (sampled, written))| sampled != written);
        let sampled: Map<String, Value> =
            differing.map(|(number, (sampled, _))| (number.to_string(), sampled.into())).collect();
        if !sampled.is_empty() {
            conversation.metadata.insert(SAMPLED_TURNS.to_owned(), sampled.into());
        }
        Ok(())
    }

    /// The start of a conversation, up to where the model first writes. Any turns in it are context.
    pub fn prompt(&self, messages: &[Message], tools: &[Value]) -> Result<Tokens> {
        Ok(self.render_messages(messages, tools, true)?.with_given_turns(usize::MAX))
    }

    /// What stands between the turn that `so_far` ends with and the start of the next one.
    pub fn replies(&self, so_far: &Tokens, messages: &[Message]) -> Result<Tokens> {
        let last_turn = so_far.last_turn();
        ensure!(!last_turn.is_empty(), "replies must follow an assistant turn");
        self.after_turn(last_turn, messages)
    }

    /// [`Self::replies`] after a turn that ended in the usual way. It cannot write the results of
    /// tools in Harmony or Gemma 4, which name the calls.
    pub fn between_turns(&self, messages: &[Message]) -> Result<Tokens> {
        let has_result = messages.iter().any(|message| matches!(message, Message::Tool(_)));
        ensure!(
            !(has_result && self.family().names_results()),
            "a result in the {} format names its call: use `replies`, which is given the turn",
            self.family()
        );
        self.after_turn(&[self.stop_id()], messages)
    }

    /// The assistant's turn after `so_far`, from the end of its header to its stop token.
    pub fn next_turn(&self, so_far: &Conversation, turn: &Turn) -> Result<Tokens> {
        self.write_turn(turn, TurnContext::after(&so_far.messages, &so_far.tools))
    }

    /// [`Self::next_turn`] after a user's message.
    pub fn turn(&self, turn: &Turn) -> Result<Tokens> {
        self.write_turn(turn, TurnContext::default())
    }

    /// Reads the ids of the turn that was sampled after `so_far`, with or without its stop token.
    pub fn parse_next(&self, so_far: &Conversation, ids: &[u32]) -> Parsed {
        self.read_turn(ids, TurnContext::after(&so_far.messages, &so_far.tools))
    }

    /// [`Self::parse_next`] after a user's message, and without the tools' schemas.
    pub fn parse(&self, ids: &[u32]) -> Parsed {
        self.read_turn(ids, TurnContext::default())
    }

    /// Text for people to read. It is never encoded again.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.vocabulary.decode(ids)
    }

    /// As transformers' `skip_special_tokens`, which keeps tags such as Qwen's `<think>`.
    pub fn decode_without_special_tokens(&self, ids: &[u32]) -> String {
        let ids = ids.iter().copied().filter(|id| !self.vocabulary.is_special(*id));
        self.decode(&Vec::from_iter(ids))
    }

    /// With `prompts`, it ends with the header of a further turn.
    pub(crate) fn render_messages(
        &self,
        messages: &[Message],
        tools: &[Value],
        prompts: bool,
    ) -> Result<Tokens> {
        self.render_with(messages, tools, prompts, &Value::Null)
    }

    /// `sampled` is as [`SAMPLED_TURNS`].
    fn render_with(
        &self,
        messages: &[Message],
        tools: &[Value],
        prompts: bool,
        sampled: &Value,
    ) -> Result<Tokens> {
        let mut number = 0;
        let (mut tokens, mut text) = (Tokens::default(), Builder::new(&self.vocabulary));
        let mut rest = self.syntax.preamble(&mut text, messages, tools);
        while let Some((context, turn, after)) = split_at_turn(rest) {
            self.syntax.context(&mut text, tokens.last_turn(), context);
            let turn_context = TurnContext::after(context, tools);
            self.syntax.header(&mut text, turn_context);
            tokens.append(text.finish()?);
            let own = self.sampled_turn(&sampled[number.to_string()], turn, turn_context);
            tokens.append(own.map_or_else(|| self.write_turn(turn, turn_context), Ok)?);
            number += 1;
            (text, rest) = (Builder::new(&self.vocabulary), after);
        }
        self.syntax.context(&mut text, tokens.last_turn(), rest);
        if prompts {
            self.syntax.header(&mut text, TurnContext::after(rest, tools));
        }
        tokens.append(text.finish()?);
        Ok(tokens)
    }

    pub(crate) fn after_turn(&self, last_turn: &[u32], messages: &[Message]) -> Result<Tokens> {
        ensure_no_turn(messages)?;
        let mut text = Builder::new(&self.vocabulary);
        self.syntax.context(&mut text, last_turn, messages);
        self.syntax.header(&mut text, TurnContext::after(messages, &[]));
        text.finish()
    }

    /// `None` if the ids are of another tokenizer, or the turn has been edited.
    fn sampled_turn(&self, ids: &Value, turn: &Turn, context: TurnContext) -> Option<Tokens> {
        let ids = Vec::<u32>::deserialize(ids).ok()?;
        let (stop, written) = ids.split_last().filter(|(last, _)| self.stop_ids.contains(last))?;
        let is_known = ids.iter().all(|id| (*id as usize) < self.vocabulary.size());
        if !is_known || self.read_turn(&ids, context).turn != *turn {
            return None;
        }
        let mut tokens = Tokens::sampled(written.to_vec());
        tokens.push(*stop, Role::Stop);
        Some(tokens)
    }

    fn write_turn(&self, turn: &Turn, context: TurnContext) -> Result<Tokens> {
        let mut text = Builder::new(&self.vocabulary);
        self.syntax.turn(&mut text, turn, context);
        text.finish()
    }

    fn read_turn(&self, ids: &[u32], context: TurnContext) -> Parsed {
        let (ids, stop) = match ids.split_last() {
            Some((last, before)) if self.stop_ids.contains(last) => (before, Some(*last)),
            _ => (ids, None),
        };
        self.syntax.parse(&self.vocabulary, ids, stop, context)
    }
}

fn split_at_turn(messages: &[Message]) -> Option<(&[Message], &Turn, &[Message])> {
    messages.iter().enumerate().find_map(|(at, message)| match message {
        Message::Assistant(turn) => Some((&messages[..at], turn, &messages[at + 1..])),
        _ => None,
    })
}

fn ensure_no_turn(messages: &[Message]) -> Result<()> {
    ensure!(split_at_turn(messages).is_none(), "context cannot hold an assistant turn");
    Ok(())
}
