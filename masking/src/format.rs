//! A conversation alternates between context, which ends with the assistant's header, and a
//! turn, which ends with a stop token. The two are encoded apart, as they are in an episode,
//! so no token can be partly trained and each turn extends the last.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use arc_files::bad_input;
use arc_traces::{Conversation, Message, Turn};
use serde_json::Value;

use crate::families::{Qwen3, Syntax, TurnContext};
use crate::family::ChatFamily;
use crate::parse::Parsed;
use crate::tokens::Tokens;
use crate::vocabulary::{Builder, Vocabulary};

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

    /// A whole conversation. It ends as the template's does, in some families with a newline.
    pub fn render(&self, conversation: &Conversation) -> Result<Tokens> {
        self.render_messages(&conversation.messages, &conversation.tools, false)
    }

    /// The start of a conversation, up to where the assistant first writes.
    pub fn prompt(&self, messages: &[Message], tools: &[Value]) -> Result<Tokens> {
        ensure_no_turn(messages)?;
        self.render_messages(messages, tools, true)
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

    /// With `prompts`, it ends with the header of a further turn.
    pub(crate) fn render_messages(
        &self,
        messages: &[Message],
        tools: &[Value],
        prompts: bool,
    ) -> Result<Tokens> {
        let (mut tokens, mut text) = (Tokens::default(), Builder::new(&self.vocabulary));
        let mut rest = self.syntax.preamble(&mut text, messages, tools);
        while let Some((context, turn, after)) = split_at_turn(rest) {
            self.syntax.context(&mut text, tokens.last_turn(), context);
            let turn_context = TurnContext::after(context, tools);
            self.syntax.header(&mut text, turn_context);
            tokens.append(text.finish()?);
            tokens.append(self.write_turn(turn, turn_context)?);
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
