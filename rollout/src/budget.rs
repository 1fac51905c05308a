use anyhow::Result;
use arc_masking::{ChatFormat, Tokens};
use arc_sandbox::excerpt;
use arc_traces::{Message, ToolResult};

const LAST_TURN: &str = include_str!("../prompts/last_turn.md");

/// The size of an episode, in the student's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// The whole episode, prompt and tool results included.
    pub max_tokens: usize,
    /// What is kept free for the answer. Tool results give way to it.
    pub answer_tokens: usize,
    /// After so many tool calls the answer is asked for.
    pub max_calls: Option<usize>,
}

/// Tool results as they enter the transcript.
pub(crate) struct Fitted {
    pub(crate) messages: Vec<Message>,
    pub(crate) tokens: Tokens,
    /// Whether they ask for the answer.
    pub(crate) is_last: bool,
}

impl Budget {
    /// Whether a prompt of this length leaves room for an answer.
    pub fn admits(&self, prompt_tokens: usize) -> bool {
        prompt_tokens + self.answer_tokens <= self.max_tokens
    }

    /// Fits results behind `used` tokens. Once there would be no room for another turn and an
    /// answer after it, the last result asks for the answer, and results are cut to leave it room.
    /// With `is_due` it asks in any case. `None` if even that request does not fit.
    pub(crate) fn fit(
        &self,
        format: &ChatFormat,
        used: usize,
        results: &[ToolResult],
        is_due: bool,
    ) -> Result<Option<Fitted>> {
        let render = |bytes: usize, is_last: bool| -> Result<Fitted> {
            let cut = |r: &ToolResult| ToolResult { content: excerpt(&r.content, bytes), ..*r };
            let mut results: Vec<ToolResult> = results.iter().map(cut).collect();
            if let Some(last) = results.last_mut().filter(|_| is_last) {
                last.content = format!("{}\n\n{}", last.content, LAST_TURN.trim_end());
            }
            let messages: Vec<Message> = results.into_iter().map(Message::Tool).collect();
            Ok(Fitted { tokens: format.between_turns(&messages)?, messages, is_last })
        };
        let left = |fitted: &Fitted| self.max_tokens.saturating_sub(used + fitted.tokens.len());

        let mut bytes = results.iter().map(|result| result.content.len()).max().unwrap_or(0);
        let whole = render(bytes, false)?;
        if !is_due && left(&whole) >= 2 * self.answer_tokens {
            return Ok(Some(whole));
        }
        loop {
            let fitted = render(bytes, true)?;
            // Below this, the note of what was left out is longer than what it replaces.
            if left(&fitted) >= self.answer_tokens || bytes <= 24 {
                return Ok((left(&fitted) > 0).then_some(fitted));
            }
            bytes = bytes * 3 / 4;
        }
    }
}
