//! Chooses a model's chat format, by comparing what its Jinja template and each of our formats
//! write for the conversations in `probe`.
//!
//! Searching the template's source for control tokens would not do, because many templates share
//! those tokens and differ in everything else.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arc_data::files::bad_input;

use crate::families::{Gemma4, Harmony, Llama3, Qwen2_5, Qwen3, Qwen3_5, Syntax};
use crate::family::ChatFamily;
use crate::format::ChatFormat;
use crate::model_template::ModelTemplate;
use crate::probe;
use crate::vocabulary::Vocabulary;

impl ChatFormat {
    /// The format of the model in `folder`. Without a `family`, the model's chat template decides,
    /// and an unknown template is an error. With one, a template that differs causes a warning.
    pub fn open(folder: &Path, family: Option<ChatFamily>) -> Result<Self> {
        choose_format(folder, family)?.with_eos_tokens_from(folder)
    }

    /// Whether the models in two folders come with the very same chat template, or both with none.
    pub fn share_template(first: &Path, second: &Path) -> Result<bool> {
        let source_in = |folder| -> Result<Option<String>> {
            Ok(ModelTemplate::read(folder)?.map(|template| template.source))
        };
        Ok(source_in(first)? == source_in(second)?)
    }
}

fn choose_format(folder: &Path, forced_family: Option<ChatFamily>) -> Result<ChatFormat> {
    let tokenizer_path = folder.join("tokenizer.json");
    let vocabulary = Arc::new(Vocabulary::load(&tokenizer_path)?);
    let template = ModelTemplate::read(folder)?;
    let default_system = template.as_ref().map(probe::default_system_prompt);
    // A format for each revision of a family, or a tag that the vocabulary lacks.
    let formats_of = |family| -> Result<Vec<ChatFormat>, &str> {
        let syntaxes = revisions(family, default_system.as_deref());
        syntaxes.into_iter().map(|syntax| ChatFormat::new(vocabulary.clone(), syntax)).collect()
    };

    if let Some(family) = forced_family {
        let mut formats = formats_of(family).map_err(|tag| {
            let path = tokenizer_path.display();
            let message = format!("{path} has no {tag} token, which {family} needs");
            bad_input(message, "set model.chat_format to the model's own family, or leave it out")
        })?;
        return Ok(match template {
            Some(template) => closest_format(&template, formats).expect("a family has a revision"),
            None => formats.swap_remove(0),
        });
    }

    let Some(template) = template else {
        return ChatFormat::new(vocabulary, Box::new(Qwen3)).map_err(|_| {
            let problem = "has no chat template, and no <|im_start|> and <|im_end|> tokens";
            bad_input(format!("{} {problem}", folder.display()), choose_a_format_hint())
        });
    };

    let mut candidates = Vec::new();
    for family in ChatFamily::ALL {
        if let Ok(formats) = formats_of(family) {
            candidates.extend(formats);
        }
    }
    recognise(&template, candidates)
}

/// The variants of a family's syntax, with the usual one first. `default_system` is the default
/// system prompt of the model's template, or `None` if the model has no template.
fn revisions(family: ChatFamily, default_system: Option<&str>) -> Vec<Box<dyn Syntax>> {
    match family {
        ChatFamily::Qwen3 => vec![Box::new(Qwen3)],
        ChatFamily::Qwen3_5 => {
            let effort = default_system.filter(|text| text.starts_with("Reasoning effort"));
            let effort = effort.unwrap_or_default();
            vec![
                Box::new(Qwen3_5 { effort: effort.to_owned(), python_scalars: false }),
                Box::new(Qwen3_5 { effort: effort.to_owned(), python_scalars: true }),
            ]
        }
        ChatFamily::Qwen2_5 => vec![Box::new(Qwen2_5::new(default_system))],
        ChatFamily::Llama3 => {
            vec![Box::new(Llama3 { is_dated: true }), Box::new(Llama3 { is_dated: false })]
        }
        ChatFamily::Harmony => vec![
            Box::new(Harmony { quotes_results: true }),
            Box::new(Harmony { quotes_results: false }),
        ],
        ChatFamily::Gemma4 => vec![Box::new(Gemma4)],
    }
}

/// The candidate that renders every probe as `template` does. It is an error if there is none.
fn recognise(template: &ModelTemplate, mut candidates: Vec<ChatFormat>) -> Result<ChatFormat> {
    // A model that we exported has one of our own templates.
    if let Some(index) = candidates.iter().position(|format| format.template() == template.source) {
        return Ok(candidates.swap_remove(index));
    }

    let subject = format!("the chat template in {}", template.path.display());
    if let Err(cause) = probe::check_renders(template) {
        return Err(bad_input(format!("{subject} cannot be run: {cause}"), choose_a_format_hint()));
    }

    // ChatML models without tools get Qwen3's format, and not Qwen2.5's.
    if !probe::supports_tools(template) {
        candidates.retain(|format| format.family() != ChatFamily::Qwen2_5);
    }
    candidates.retain(|format| probe::shares_syntax(template, format));
    // Every turn in Qwen3's probes has thinking, so they also match a template that writes a
    // thinking block only where there is thinking. A family without thinking therefore wins a tie.
    candidates.sort_by_key(|format| format.family().has_thinking());

    let Some(format) = closest_format(template, candidates) else {
        let message = format!("{subject} is of no format that we know");
        return Err(bad_input(message, choose_a_format_hint()));
    };
    if let Some(difference) = probe::differences(template, &format).first() {
        let family = format.family();
        let message = format!("{subject} is nearest to {family}, but {difference}");
        let hint = format!("set model.chat_format to \"{family}\" to train in that format anyway");
        return Err(bad_input(message, hint));
    }
    Ok(format.with_warning(unused_system_prompt_warning(template)))
}

/// The first of the formats that differ from `template` on the fewest probes. It carries a warning
/// if it differs at all.
fn closest_format(template: &ModelTemplate, formats: Vec<ChatFormat>) -> Option<ChatFormat> {
    let compared =
        formats.into_iter().map(|format| (probe::differences(template, &format), format));
    let (differences, format) = compared.min_by_key(|(differences, _)| differences.len())?;

    let family = format.family();
    let path = template.path.display();
    let warning = differences.first().map(|difference| {
        format!("the {family} chat format is used, but the template in {path} {difference}")
    });
    Some(format.with_warning(warning))
}

/// A ChatML template without tools gets Qwen3's format, which adds no default system prompt.
fn unused_system_prompt_warning(template: &ModelTemplate) -> Option<String> {
    let system_prompt = probe::default_system_prompt(template);
    if system_prompt.is_empty() || probe::supports_tools(template) {
        return None;
    }
    Some(format!(
        "the template in {} has the default system prompt {system_prompt:?}, which is used only \
         if you copy it into `harness.system`",
        template.path.display()
    ))
}

fn choose_a_format_hint() -> String {
    let names = ChatFamily::ALL.map(|family| family.to_string()).join(", ");
    format!("set model.chat_format to train it in one of these: {names}")
}
