//! [`ChatFormat`], which renders conversations as tokens and parses sampled turns.
//!
//! A conversation alternates between context, which ends with the assistant's header, and a turn,
//! which ends with a stop token. Context and turns are encoded separately, as they are during a
//! rollout. So no token is partly trained, and each turn's tokens extend those before it.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use arc_data::files::{bad_input, read_json};
use arc_data::traces::{Conversation, Message, SAMPLED_TURNS, Turn};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::builder::TokenBuilder;
use crate::families::{Qwen3, Syntax, TurnContext};
use crate::family::ChatFamily;
use crate::parse::Parsed;
use crate::response_template::response_template;
use crate::tokens::{Role, Tokens};
use crate::vocabulary::Vocabulary;

const MAX_STOP_TOKENS: usize = 4;

/// One family's chat syntax together with a model's tokenizer. See [`ChatFormat::open`].
pub struct ChatFormat {
    vocabulary: Arc<Vocabulary>,
    syntax: Box<dyn Syntax>,
    stop_ids: Vec<u32>,
    template: String,
    warnings: Vec<String>,
}

impl ChatFormat {
    /// Qwen3's format with the folder's `tokenizer.json`. The folder's chat template is ignored.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let vocabulary = Arc::new(Vocabulary::load(&path)?);
        Self::new(vocabulary, Box::new(Qwen3)).map_err(|_| {
            let message = format!("{} has no <|im_start|> and <|im_end|> tokens", path.display());
            bad_input(message, "use a ChatML model, such as Qwen3 or SmolLM2-Instruct")
        })
    }

    /// Fails with the first tag that `syntax` requires and `vocabulary` has no token for.
    pub(crate) fn new(
        vocabulary: Arc<Vocabulary>,
        syntax: Box<dyn Syntax>,
    ) -> Result<Self, &'static str> {
        for tag in syntax.required_tags() {
            if vocabulary.control_id(tag).is_none() {
                return Err(tag);
            }
        }

        let stop_tags = syntax.stop_tags().iter();
        let stop_ids = stop_tags.filter_map(|tag| vocabulary.control_id(tag)).collect();
        let template = syntax.template();
        Ok(Self { vocabulary, syntax, stop_ids, template, warnings: Vec::new() })
    }

    /// Adds the special tokens at which transformers' `generate` stops to the stop tokens.
    pub(crate) fn with_eos_tokens_from(mut self, folder: &Path) -> Result<Self> {
        let path = folder.join("generation_config.json");
        for id in read_eos_token_ids(&path)? {
            // A required tag, such as Harmony's `<|end|>`, has its own meaning within a turn.
            let mut required_tags = self.syntax.required_tags().iter();
            let is_required = required_tags.any(|tag| self.vocabulary.control_id(tag) == Some(id));
            if self.vocabulary.is_special(id) && !is_required && !self.stop_ids.contains(&id) {
                self.stop_ids.push(id);
            }
        }

        if self.stop_ids.len() > MAX_STOP_TOKENS {
            let message = format!(
                "{} brings the number of stop tokens above the limit of {MAX_STOP_TOKENS}",
                path.display()
            );
            let hint = "copy the model, and remove some ids from `eos_token_id` in the copy";
            return Err(bad_input(message, hint));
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

    /// Messages for the user that say where this format differs from the model's own template.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// This format as a Jinja template, for transformers and the inference servers.
    pub fn template(&self) -> &str {
        &self.template
    }

    /// The `response_template` with which transformers parses a turn of this format.
    pub fn response_template(&self) -> Value {
        response_template(self.family())
    }

    /// The token that usually ends a turn, which is the first of [`Self::stop_ids`].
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

    /// The ids of the tokenizer's added tokens, such as `<|im_end|>`.
    pub fn added_ids(&self) -> Vec<u32> {
        self.vocabulary.added_ids()
    }

    /// The lowest id of this tokenizer that stands for another token in `other`, or for none there.
    pub fn first_token_unlike(&self, other: &Self) -> Option<u32> {
        let mut ids = 0..self.vocabulary.size() as u32;
        ids.find(|&id| self.vocabulary.token(id) != other.vocabulary.token(id))
    }

    /// Renders a whole conversation. It ends as in the Jinja template, which for some families
    /// means a newline after the last stop token. A turn whose ids [`Self::record_sampled_turns`]
    /// stored keeps those ids, provided that they still parse to the same turn.
    pub fn render(&self, conversation: &Conversation) -> Result<Tokens> {
        let Conversation { messages, tools, metadata } = conversation;
        let sampled_turns = metadata.get(SAMPLED_TURNS).unwrap_or(&Value::Null);
        let tokens = self.render_with_sampled_turns(messages, tools, false, sampled_turns)?;
        Ok(tokens.with_given_turns(conversation.given_turns()))
    }

    /// Stores in the conversation's metadata the ids of each turn that was sampled with other ids
    /// than rendering gives. `tokens` is the rollout that the conversation came from.
    pub fn record_sampled_turns(
        &self,
        conversation: &mut Conversation,
        tokens: &Tokens,
    ) -> Result<()> {
        let rendering = self.render(conversation)?;
        let turn_pairs = tokens.trained_turns().into_iter().zip(rendering.trained_turns());

        let mut differing = Map::new();
        for (turn_index, (sampled, rendered)) in (conversation.given_turns()..).zip(turn_pairs) {
            if sampled != rendered {
                differing.insert(turn_index.to_string(), sampled.into());
            }
        }

        if !differing.is_empty() {
            conversation.metadata.insert(SAMPLED_TURNS.to_owned(), differing.into());
        }
        Ok(())
    }

    /// Renders the start of a conversation with the generation prompt, that is, the header of the
    /// next turn. Assistant turns among `messages` are not trained.
    pub fn prompt(&self, messages: &[Message], tools: &[Value]) -> Result<Tokens> {
        Ok(self.render_messages(messages, tools, true)?.with_given_turns(usize::MAX))
    }

    /// Renders the tool results or user messages that answer the last turn of `so_far`, followed by
    /// the header of the next turn.
    pub fn replies(&self, so_far: &Tokens, messages: &[Message]) -> Result<Tokens> {
        let last_turn = so_far.last_turn();
        ensure!(!last_turn.is_empty(), "replies must follow an assistant turn");
        self.render_context(last_turn, messages)
    }

    /// Like [`Self::replies`], after any turn that ended with [`Self::stop_id`]. Fails for tool
    /// results in Harmony and Gemma 4, which need the tool's name from the turn.
    pub fn between_turns(&self, messages: &[Message]) -> Result<Tokens> {
        let has_result = messages.iter().any(|message| matches!(message, Message::Tool(_)));
        ensure!(
            !(has_result && self.family().names_tool_results()),
            "a result in the {} format names its call: use `replies`, which is given the turn",
            self.family()
        );
        self.render_context(&[self.stop_id()], messages)
    }

    /// Renders the assistant turn that follows `so_far`, from after its header to its stop token.
    pub fn next_turn(&self, so_far: &Conversation, turn: &Turn) -> Result<Tokens> {
        self.render_turn(turn, TurnContext::after(&so_far.messages, &so_far.tools))
    }

    /// Like [`Self::next_turn`], for a turn that follows a user message.
    pub fn turn(&self, turn: &Turn) -> Result<Tokens> {
        self.render_turn(turn, TurnContext::default())
    }

    /// Parses the ids of the turn that was sampled after `so_far`, with or without its stop token.
    pub fn parse_next(&self, so_far: &Conversation, ids: &[u32]) -> Parsed {
        self.parse_turn(ids, TurnContext::after(&so_far.messages, &so_far.tools))
    }

    /// Like [`Self::parse_next`], for a turn that follows a user message, and without tool schemas.
    pub fn parse(&self, ids: &[u32]) -> Parsed {
        self.parse_turn(ids, TurnContext::default())
    }

    /// Decodes ids for people to read. The text is never encoded again.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.vocabulary.decode(ids)
    }

    /// Decodes like transformers with `skip_special_tokens`, which keeps tags such as `<think>`.
    pub fn decode_without_special_tokens(&self, ids: &[u32]) -> String {
        let ordinary_ids: Vec<u32> =
            ids.iter().copied().filter(|id| !self.vocabulary.is_special(*id)).collect();
        self.decode(&ordinary_ids)
    }

    /// Our counterpart of transformers' `apply_chat_template`.
    pub(crate) fn render_messages(
        &self,
        messages: &[Message],
        tools: &[Value],
        add_generation_prompt: bool,
    ) -> Result<Tokens> {
        self.render_with_sampled_turns(messages, tools, add_generation_prompt, &Value::Null)
    }

    /// `sampled_turns` maps the index of a turn to its sampled ids, as under [`SAMPLED_TURNS`].
    fn render_with_sampled_turns(
        &self,
        messages: &[Message],
        tools: &[Value],
        add_generation_prompt: bool,
        sampled_turns: &Value,
    ) -> Result<Tokens> {
        let mut tokens = Tokens::default();
        let mut builder = TokenBuilder::new(&self.vocabulary);
        let mut rest = self.syntax.write_preamble(&mut builder, messages, tools);

        let mut turn_index = 0;
        while let Some((before, turn, after)) = split_at_first_turn(rest) {
            let context = TurnContext::after(before, tools);
            self.syntax.write_context(&mut builder, tokens.last_turn(), before);
            self.syntax.write_header(&mut builder, context);
            tokens.append(builder.finish()?);

            let stored_ids = &sampled_turns[turn_index.to_string()];
            match self.restore_sampled_turn(stored_ids, turn, context) {
                Some(sampled) => tokens.append(sampled),
                None => tokens.append(self.render_turn(turn, context)?),
            }

            builder = TokenBuilder::new(&self.vocabulary);
            rest = after;
            turn_index += 1;
        }

        self.syntax.write_context(&mut builder, tokens.last_turn(), rest);
        if add_generation_prompt {
            self.syntax.write_header(&mut builder, TurnContext::after(rest, tools));
        }
        tokens.append(builder.finish()?);
        Ok(tokens)
    }

    /// Renders `messages`, which follow the ids `last_turn`, and the header of the next turn.
    pub(crate) fn render_context(&self, last_turn: &[u32], messages: &[Message]) -> Result<Tokens> {
        ensure!(split_at_first_turn(messages).is_none(), "context cannot hold an assistant turn");

        let mut builder = TokenBuilder::new(&self.vocabulary);
        self.syntax.write_context(&mut builder, last_turn, messages);
        self.syntax.write_header(&mut builder, TurnContext::after(messages, &[]));
        builder.finish()
    }

    /// The stored ids of `turn` as tokens. `None` if no ids are stored, if they come from another
    /// tokenizer, or if the turn has been edited since.
    fn restore_sampled_turn(
        &self,
        stored_ids: &Value,
        turn: &Turn,
        context: TurnContext,
    ) -> Option<Tokens> {
        let ids = Vec::<u32>::deserialize(stored_ids).ok()?;
        let (body, stop_id) = self.split_off_stop(&ids);
        let stop_id = stop_id?;

        let are_in_vocabulary = ids.iter().all(|id| (*id as usize) < self.vocabulary.size());
        if !are_in_vocabulary || self.parse_turn(&ids, context).turn != *turn {
            return None;
        }

        let mut tokens = Tokens::sampled(body.to_vec());
        tokens.push(stop_id, Role::Stop);
        Some(tokens)
    }

    fn render_turn(&self, turn: &Turn, context: TurnContext) -> Result<Tokens> {
        let mut builder = TokenBuilder::new(&self.vocabulary);
        self.syntax.write_turn(&mut builder, turn, context);
        builder.finish()
    }

    fn parse_turn(&self, ids: &[u32], context: TurnContext) -> Parsed {
        let (body, stop_id) = self.split_off_stop(ids);
        self.syntax.parse_turn(&self.vocabulary, body, stop_id, context)
    }

    /// The ids before a final stop token, and that token. A truncated turn has no stop token.
    fn split_off_stop<'a>(&self, ids: &'a [u32]) -> (&'a [u32], Option<u32>) {
        match ids.split_last() {
            Some((last, body)) if self.stop_ids.contains(last) => (body, Some(*last)),
            _ => (ids, None),
        }
    }
}

/// The `eos_token_id` of a `generation_config.json`, which is one id or a list of ids.
fn read_eos_token_ids(path: &Path) -> Result<Vec<u32>> {
    if !path.exists() {
        return Ok(Vec::new());
    }
    let config: Value = read_json(path)?;
    let entries = match &config["eos_token_id"] {
        Value::Array(entries) => entries.as_slice(),
        single => std::slice::from_ref(single),
    };
    Ok(entries.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect())
}

/// The messages before the first assistant turn, that turn, and the messages after it.
fn split_at_first_turn(messages: &[Message]) -> Option<(&[Message], &Turn, &[Message])> {
    for (index, message) in messages.iter().enumerate() {
        if let Message::Assistant(turn) = message {
            return Some((&messages[..index], turn, &messages[index + 1..]));
        }
    }
    None
}
