//! What each segment of an episode opens with, and how much of the budget it gets.
//!
//! A segment opens with the episode's prompt, to which are added the reports of earlier personas,
//! the present one's instruction, and its summary. The prompt counts against the budget once.

use anyhow::Result;
use arc_data::traces::Message;
use arc_masking::ChatFormat;

use crate::budget::Budget;
use crate::persona::Persona;
use crate::segment::Segment;
use crate::wording::wording;

/// When an episode starts a new segment. By default it never does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segmenting<'a> {
    /// The whole episode, if a full context is summarised. [`Budget`] is then that of one context.
    pub episode_tokens: Option<usize>,
    /// Each gets an even share of the tokens that those before it have left.
    pub personas: &'a [Persona],
}

/// What holds within one segment.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) budget: Budget,
    /// Enough is left for another segment after this one is full.
    pub(crate) may_summarise: bool,
    /// No persona follows.
    pub(crate) gives_answer: bool,
}

pub(crate) struct Contexts<'a> {
    prompt: Segment,
    budget: Budget,
    /// The present one, and those to come.
    personas: &'a [Persona],
    summarises: bool,
    /// The tokens beyond the prompt that the episode has left, and that the present persona has.
    left: usize,
    share: usize,
    reports: Vec<String>,
    summary: Option<String>,
}

impl<'a> Contexts<'a> {
    pub(crate) fn new(prompt: Segment, mut budget: Budget, segmenting: Segmenting<'a>) -> Self {
        let Segmenting { episode_tokens, personas } = segmenting;
        let left = episode_tokens.unwrap_or(budget.max_tokens).saturating_sub(prompt.tokens.len());
        let share = left / personas.len().max(1);
        if personas.len() > 1 {
            // An answer is demanded once twice this is left, which must not be from the start.
            budget.answer_tokens = budget.answer_tokens.min(share / 4).max(1);
        }
        let (summarises, reports) = (episode_tokens.is_some(), Vec::new());
        Self { prompt, budget, personas, summarises, left, share, reports, summary: None }
    }

    pub(crate) fn open(&self, format: &ChatFormat) -> Result<(Segment, Limits)> {
        let (room, gives_answer) =
            (self.prompt.tokens.len() + self.share, self.personas.len() <= 1);
        let Budget { max_tokens, answer_tokens, .. } = self.budget;
        let limits = Limits {
            budget: Budget { max_tokens: max_tokens.min(room), ..self.budget },
            may_summarise: self.summarises && room >= max_tokens + 2 * answer_tokens,
            gives_answer,
        };
        let instruction = self.personas.first().map(|Persona { name, prompt }| {
            let ending = wording(if gives_answer { "answer" } else { "hand over" });
            let part = wording("persona").replace("{name}", name).replace("{prompt}", prompt);
            format!("{part} {ending}")
        });
        let additions: Vec<&str> = self
            .reports
            .iter()
            .chain(&instruction)
            .chain(&self.summary)
            .map(String::as_str)
            .collect();
        if additions.is_empty() {
            return Ok((self.prompt.clone(), limits));
        }
        let (mut conversation, additions) =
            (self.prompt.conversation.clone(), additions.join("\n\n"));
        match conversation.messages.last_mut() {
            Some(Message::User(text)) => text.extend(["\n\n", &additions]),
            _ => conversation.messages.push(Message::User(additions)),
        }
        Ok((Segment::open(conversation, format)?, limits))
    }

    /// The present persona goes on after a segment of that length.
    pub(crate) fn summarise(&mut self, tokens: usize, summary: &str) {
        self.spend(tokens);
        self.summary = Some(wording("summary").replace("{summary}", summary.trim()));
    }

    /// The next one takes over.
    pub(crate) fn hand_over(&mut self, tokens: usize, notes: &str) {
        self.spend(tokens);
        let report = wording("notes").replace("{name}", &self.personas[0].name);
        self.reports.push(report.replace("{notes}", notes.trim()));
        (self.personas, self.summary) = (&self.personas[1..], None);
        self.share = self.left / self.personas.len();
    }

    fn spend(&mut self, tokens: usize) {
        let spent = tokens.saturating_sub(self.prompt.tokens.len());
        (self.left, self.share) = (self.left - spent, self.share - spent);
    }
}
