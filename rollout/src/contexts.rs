//! Divides an episode into segments: what each segment's context opens with, and how much of the
//! budget the segment gets.
//!
//! A segment opens with the episode's prompt, followed by the reports of earlier personas, the current
//! persona's instruction, and the summary of the current persona's work so far. The prompt counts
//! against the episode's budget only once.

use anyhow::Result;
use arc_data::traces::Message;
use arc_masking::ChatFormat;

use crate::budget::Budget;
use crate::persona::Persona;
use crate::segment::Segment;
use crate::wording::wording;

/// When an episode starts a new segment. By default an episode has only one segment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segmenting<'a> {
    /// The token budget of the whole episode. If it is set, a full context is summarised, and
    /// [`Budget::max_tokens`] is the length of one context.
    pub episode_tokens: Option<usize>,
    /// Each persona gets an even share of the tokens that the personas before it have left.
    pub personas: &'a [Persona],
}

/// What the model may and must do within one segment.
#[derive(Clone, Copy)]
pub(crate) struct SegmentRules {
    pub(crate) budget: Budget,
    /// Whether enough tokens are left for another segment once this segment is full.
    pub(crate) may_summarise: bool,
    /// Whether the segment is to give the final answer, because no other persona follows.
    pub(crate) gives_answer: bool,
}

/// What an episode carries from one segment to the next.
pub(crate) struct Contexts<'a> {
    prompt: Segment,
    budget: Budget,
    /// The current persona, followed by those that have not played yet.
    personas: &'a [Persona],
    allows_summaries: bool,
    /// The tokens that the episode may still spend, not counting the prompt.
    episode_tokens_left: usize,
    /// The part of `episode_tokens_left` that the current persona may spend.
    persona_tokens_left: usize,
    /// The reports of the personas that have finished.
    reports: Vec<String>,
    /// The current persona's latest summary.
    summary: Option<String>,
}

impl<'a> Contexts<'a> {
    pub(crate) fn new(prompt: Segment, mut budget: Budget, segmenting: Segmenting<'a>) -> Self {
        let Segmenting { episode_tokens, personas } = segmenting;
        let total_tokens = episode_tokens.unwrap_or(budget.max_tokens);
        let episode_tokens_left = total_tokens.saturating_sub(prompt.tokens.len());
        let persona_tokens_left = episode_tokens_left / personas.len().max(1);

        if personas.len() > 1 {
            // The answer is demanded once only twice `answer_tokens` are left. Without this cap, a
            // persona with a small share would get that demand after its first turn.
            budget.answer_tokens = budget.answer_tokens.min(persona_tokens_left / 4).max(1);
        }

        Self {
            prompt,
            budget,
            personas,
            allows_summaries: episode_tokens.is_some(),
            episode_tokens_left,
            persona_tokens_left,
            reports: Vec::new(),
            summary: None,
        }
    }

    /// The rules of the next segment.
    pub(crate) fn rules(&self) -> SegmentRules {
        let Budget { max_tokens, answer_tokens, .. } = self.budget;
        let available = self.prompt.tokens.len() + self.persona_tokens_left;
        SegmentRules {
            budget: Budget { max_tokens: max_tokens.min(available), ..self.budget },
            may_summarise: self.allows_summaries && available >= max_tokens + 2 * answer_tokens,
            gives_answer: self.is_last_persona(),
        }
    }

    /// The next segment, ready for its first turn.
    pub(crate) fn open_segment(&self, format: &ChatFormat) -> Result<Segment> {
        let mut additions = self.reports.clone();
        additions.extend(self.persona_instruction());
        additions.extend(self.summary.clone());
        if additions.is_empty() {
            return Ok(self.prompt.clone());
        }

        let added_text = additions.join("\n\n");
        let mut conversation = self.prompt.conversation.clone();
        match conversation.messages.last_mut() {
            Some(Message::User(request)) => request.extend(["\n\n", &added_text]),
            _ => conversation.messages.push(Message::User(added_text)),
        }
        Segment::open(conversation, format)
    }

    /// Ends a segment of `segment_tokens` tokens. The current persona goes on from `summary`.
    pub(crate) fn summarise(&mut self, segment_tokens: usize, summary: &str) {
        self.spend(segment_tokens);
        self.summary = Some(wording("summary").replace("{summary}", summary.trim()));
    }

    /// Ends a segment of `segment_tokens` tokens. The next persona takes over, and is shown `report`.
    pub(crate) fn hand_over(&mut self, segment_tokens: usize, report: &str) {
        self.spend(segment_tokens);
        let template = wording("notes").replace("{name}", &self.personas[0].name);
        self.reports.push(template.replace("{notes}", report.trim()));

        self.personas = &self.personas[1..];
        self.summary = None;
        self.persona_tokens_left = self.episode_tokens_left / self.personas.len();
    }

    fn spend(&mut self, segment_tokens: usize) {
        let spent = segment_tokens.saturating_sub(self.prompt.tokens.len());
        self.episode_tokens_left -= spent;
        self.persona_tokens_left -= spent;
    }

    fn is_last_persona(&self) -> bool {
        self.personas.len() <= 1
    }

    /// Tells the model which persona it plays, and how to end its part.
    fn persona_instruction(&self) -> Option<String> {
        let Persona { name, prompt } = self.personas.first()?;
        let role = wording("persona").replace("{name}", name).replace("{prompt}", prompt);
        let how_to_end = wording(if self.is_last_persona() { "answer" } else { "hand over" });
        Some(format!("{role} {how_to_end}"))
    }
}
