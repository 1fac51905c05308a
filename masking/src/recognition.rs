//! Chooses a format by what the model's template writes for a sample conversation. Its source is
//! not searched for markers, as many templates share them and differ in the rest.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::traces::{Message, ToolCall, ToolResult, Turn};
use serde_json::{Map, Value, json};

use crate::families::{Gemma4, Harmony, Llama3, Qwen2_5, Qwen3, Qwen3_5, Syntax};
use crate::family::ChatFamily;
use crate::format::ChatFormat;
use crate::model_template::ModelTemplate;
use crate::tokens::Role;
use crate::vocabulary::Vocabulary;

const QUESTION: &str = "Is the door locked?";
const TOOL_DESCRIPTION: &str = "Looks at a thing.";

impl ChatFormat {
    /// The format of the model in `folder`, checked against its chat template. Without a `family`
    /// the template decides, and one that we do not know is refused.
    pub fn open(folder: &Path, family: Option<ChatFamily>) -> Result<Self> {
        choose_format(folder, family)?.with_end_tokens_of(folder)
    }
}

fn choose_format(folder: &Path, forced: Option<ChatFamily>) -> Result<ChatFormat> {
    let path = folder.join("tokenizer.json");
    let vocabulary = Arc::new(Vocabulary::load(&path)?);
    let template = ModelTemplate::read(folder)?;
    let default_system = template.as_ref().map(default_system);
    let formats_of = |family| -> Result<Vec<ChatFormat>, &str> {
        let revisions = revisions(family, default_system.as_deref()).into_iter();
        revisions.map(|syntax| ChatFormat::new(vocabulary.clone(), syntax)).collect()
    };
    let Some(family) = forced else {
        let Some(template) = template else {
            return ChatFormat::new(vocabulary, Box::new(Qwen3)).map_err(|_| {
                let problem = "has no chat template, and no <|im_start|> and <|im_end|> tokens";
                bad_input(format!("{} {problem}", folder.display()), hint())
            });
        };
        let formats = ChatFamily::ALL.into_iter().flat_map(formats_of).flatten();
        return recognise(&template, formats.collect());
    };
    let mut formats = formats_of(family).map_err(|tag| {
        let message = format!("{} has no {tag} token, which {family} needs", path.display());
        bad_input(message, "set model.chat_format to the model's own family, or leave it out")
    })?;
    Ok(match template {
        Some(template) => closest(&template, formats).expect("a family has a revision"),
        None => formats.swap_remove(0),
    })
}

/// The variants of a family's format, the usual one first. `default_system` is what the model's
/// template says where no system message is given, or `None` if it has no template.
fn revisions(family: ChatFamily, default_system: Option<&str>) -> Vec<Box<dyn Syntax>> {
    match family {
        ChatFamily::Qwen3 => vec![Box::new(Qwen3)],
        ChatFamily::Qwen3_5 => {
            let effort = default_system.filter(|text| text.starts_with("Reasoning effort"));
            let effort = || effort.unwrap_or_default().to_owned();
            [false, true]
                .map(|python_scalars| Box::new(Qwen3_5 { effort: effort(), python_scalars }) as _)
                .into()
        }
        ChatFamily::Qwen2_5 => vec![Box::new(Qwen2_5::new(default_system))],
        ChatFamily::Llama3 => {
            [true, false].map(|is_dated| Box::new(Llama3 { is_dated }) as _).into()
        }
        ChatFamily::Harmony => {
            [true, false].map(|quotes_results| Box::new(Harmony { quotes_results }) as _).into()
        }
        ChatFamily::Gemma4 => vec![Box::new(Gemma4)],
    }
}

fn recognise(template: &ModelTemplate, mut formats: Vec<ChatFormat>) -> Result<ChatFormat> {
    // An export has our own template.
    if let Some(at) = formats.iter().position(|format| format.template() == template.source) {
        return Ok(formats.swap_remove(at));
    }
    let path = template.path.display();
    for sample in samples(template, true) {
        sample.theirs(template).map_err(|cause| {
            bad_input(format!("the chat template in {path} cannot be run: {cause}"), hint())
        })?;
    }
    // The ChatML models that have no tools get Qwen3's format.
    formats.retain(|format| format.family() != ChatFamily::Qwen2_5 || has_tools(template));
    formats.retain(|format| shares_syntax(template, format));
    // A template that writes thinking only where there is some fits Qwen3's samples too, as all of
    // those have it. So the family that does not think wins a tie.
    formats.sort_by_key(|format| format.family().thinks());
    let format = closest(template, formats).ok_or_else(|| {
        bad_input(format!("the chat template in {path} is of no format that we know"), hint())
    })?;
    if let Some(difference) = differences(template, &format).first() {
        let family = format.family();
        let message =
            format!("the chat template in {path} is nearest to {family}, but {difference}");
        let hint = format!(
            "set model.chat_format to \"{family}\" to train it in that format all the same"
        );
        return Err(bad_input(message, hint));
    }
    let system =
        Some(default_system(template)).filter(|text| !text.is_empty() && !has_tools(template));
    Ok(format.with_warning(system.map(|text| {
        format!("the template in {path} has the default system prompt {text:?}, which is used only if `harness.system` says so")
    })))
}

fn hint() -> String {
    let names = ChatFamily::ALL.map(|family| family.to_string()).join(", ");
    format!("set model.chat_format to train it in one of these: {names}")
}

/// The first of those that differ on the fewest samples, with a warning if it differs at all.
fn closest(template: &ModelTemplate, formats: Vec<ChatFormat>) -> Option<ChatFormat> {
    let compared = formats.into_iter().map(|format| (differences(template, &format), format));
    let (differences, format) = compared.min_by_key(|(differences, _)| differences.len())?;
    let (family, path) = (format.family(), template.path.display());
    let warning = differences.first().map(|difference| {
        format!("the {family} chat format is used, but the template in {path} {difference}")
    });
    Some(format.with_warning(warning))
}

fn differences(template: &ModelTemplate, format: &ChatFormat) -> Vec<String> {
    // ChatML without tools says nothing of calls or thinking, so Qwen3's contradict nothing.
    let is_qwen3 = format.family() == ChatFamily::Qwen3;
    if is_qwen3 && !has_tools(template) && shares_syntax(template, format) {
        return Vec::new();
    }
    let difference = |sample: Sample| match (sample.theirs(template), sample.ours(format)) {
        (Ok(theirs), Ok(ours)) => first_difference(&theirs, &ours),
        (Err(cause), _) => Some(format!("cannot be run: {cause}")),
        (_, Err(cause)) => Some(format!("cannot be compared with it: {cause}")),
    };
    samples(template, format.family().thinks()).into_iter().filter_map(difference).collect()
}

fn first_difference(theirs: &str, ours: &str) -> Option<String> {
    let same = theirs.chars().zip(ours.chars()).take_while(|(a, b)| a == b).count();
    let around =
        |text: &str| text.chars().skip(same.saturating_sub(20)).take(60).collect::<String>();
    (theirs != ours).then(|| format!("has {:?} where we write {:?}", around(theirs), around(ours)))
}

/// Whether the template writes a user's message, and any call with its result, as `format` does.
/// Revisions of one family's template agree in these, and differ in wording and in thinking.
fn shares_syntax(template: &ModelTemplate, format: &ChatFormat) -> bool {
    let has = |sample: Sample, ids: &[u32]| {
        sample.theirs(template).is_ok_and(|theirs| theirs.contains(format.decode(ids).trim_start()))
    };
    let question = Sample::question();
    let has_frame =
        format.after_turn(&[], &question.messages).is_ok_and(|ours| has(question, ours.ids()));
    let has_call = || {
        let call = Sample { prompts: false, ..Sample::call(false) };
        format.render_messages(&call.messages, &call.tools, false).is_ok_and(|ours| {
            let before = ours.roles().iter().take_while(|role| **role != Role::ToolCall).count();
            has(call, &ours.ids()[before..])
        })
    };
    has_frame && (!has_tools(template) || has_call())
}

fn has_tools(template: &ModelTemplate) -> bool {
    Sample::offer().theirs(template).map_or(true, |text| text.contains(TOOL_DESCRIPTION))
}

/// The ChatML system message that the template writes by itself. Empty if there is none.
fn default_system(template: &ModelTemplate) -> String {
    let text = Sample::question().theirs(template).unwrap_or_default();
    let message =
        text.strip_prefix("<|im_start|>system\n").and_then(|t| t.split_once("<|im_end|>"));
    message.map_or("", |(system, _)| system).to_owned()
}

/// No turn in them stands before a later user's message, where templates rewrite the past.
fn samples(template: &ModelTemplate, thinks: bool) -> Vec<Sample> {
    let mut samples = vec![Sample::question(), Sample::answer(thinks)];
    samples.extend(has_tools(template).then(|| Sample::call(thinks)));
    samples
}

struct Sample {
    messages: Vec<Message>,
    tools: Vec<Value>,
    /// Whether it ends with the header of a further turn.
    prompts: bool,
}

impl Sample {
    fn question() -> Self {
        Self { messages: vec![Message::User(QUESTION.into())], tools: Vec::new(), prompts: true }
    }

    fn offer() -> Self {
        let properties = json!({
            "thing": {"type": "string", "description": "Its name."},
            "closely": {"type": "boolean", "description": "Whether to step up to it."},
        });
        let parameters = json!({"type": "object", "properties": properties, "required": ["thing"]});
        let function =
            json!({"name": "look", "description": TOOL_DESCRIPTION, "parameters": parameters});
        let messages = vec![Message::System("Be brief.".into()), Message::User(QUESTION.into())];
        Self {
            messages,
            tools: vec![json!({"type": "function", "function": function})],
            prompts: true,
        }
    }

    fn answer(thinks: bool) -> Self {
        let mut messages = Self::offer().messages;
        messages.push(Self::turn(thinks, "It is.", Vec::new()));
        Self { messages, tools: Vec::new(), prompts: false }
    }

    fn call(thinks: bool) -> Self {
        let arguments =
            Map::from_iter([("thing".into(), "door".into()), ("closely".into(), true.into())]);
        let mut sample = Self::offer();
        sample.messages.extend([
            Self::turn(thinks, "", vec![ToolCall { name: "look".into(), arguments }]),
            Message::Tool(ToolResult { content: "It has a bolt.".into(), is_error: false }),
        ]);
        sample
    }

    fn turn(thinks: bool, content: &str, calls: Vec<ToolCall>) -> Message {
        let reasoning = if thinks { "Let me see." } else { "" };
        Message::Assistant(Turn { reasoning: reasoning.into(), content: content.into(), calls })
    }

    fn theirs(&self, template: &ModelTemplate) -> Result<String, String> {
        template.render(&self.messages, &self.tools, self.prompts)
    }

    fn ours(&self, format: &ChatFormat) -> Result<String> {
        Ok(format.decode(format.render_messages(&self.messages, &self.tools, self.prompts)?.ids()))
    }
}
