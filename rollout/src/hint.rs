//! Hints: the start of a known solution, which an episode is given in place of its own first turns.
//!
//! The episode loop treats a hint's turns like the policy's own. It runs their tool calls in the live
//! environment, and counts them against the budget. Their tokens are never trained.

use anyhow::Result;
use arc_data::traces::{Conversation, Turn};
use arc_masking::{ChatFormat, Tokens};

/// The part of a solution that hints are cut from. It does not hold the solution's answer.
#[derive(Debug)]
pub struct Solution {
    turns: Vec<SolutionTurn>,
}

#[derive(Debug)]
struct SolutionTurn {
    turn: Turn,
    /// How many of the turn's tokens a hint may give.
    tokens: usize,
    /// Whether those are all of its tokens. Of the turn that answers, only the thinking is kept.
    is_whole: bool,
}

/// The first tokens of a [`Solution`]. The default hint is empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hint<'a> {
    turns: &'a [SolutionTurn],
    tokens: usize,
}

/// What a hint gives of an episode's next turn.
pub(crate) struct GivenTurn<'a> {
    pub(crate) ids: Vec<u32>,
    /// The turn, if `ids` are all of it. Otherwise the policy writes the rest.
    pub(crate) whole: Option<&'a Turn>,
}

impl Solution {
    /// Keeps `turns` up to the first that answers, and the thinking of that turn up to the answer.
    ///
    /// A turn answers if it is the last, if it calls no tool, or if it holds the text `answer`, as
    /// does a call that tries the final program out.
    pub fn new(turns: &[&Turn], answer: &str, format: &ChatFormat) -> Result<Self> {
        let answer = Some(answer.trim()).filter(|answer| !answer.is_empty());
        let mut kept = Vec::new();
        for (index, &turn) in turns.iter().enumerate() {
            let is_last = index + 1 == turns.len();
            if is_last || turn.calls.is_empty() || answer.is_some_and(|text| mentions(turn, text)) {
                kept.push(SolutionTurn::thinking_before(answer, turn, format)?);
                break;
            }
            let tokens = format.turn(turn)?.len();
            kept.push(SolutionTurn { turn: turn.clone(), tokens, is_whole: true });
        }
        Ok(Self { turns: kept })
    }

    /// The length of the longest hint.
    pub fn tokens(&self) -> usize {
        self.turns.iter().map(|turn| turn.tokens).sum()
    }

    /// The hint that gives this share of the tokens, rounded up.
    pub fn hint(&self, share: f64) -> Hint<'_> {
        Hint { turns: &self.turns, tokens: (share * self.tokens() as f64).ceil() as usize }
    }
}

impl SolutionTurn {
    fn thinking_before(answer: Option<&str>, turn: &Turn, format: &ChatFormat) -> Result<Self> {
        let end = answer.and_then(|answer| turn.reasoning.find(answer));
        let reasoning = turn.reasoning[..end.unwrap_or(turn.reasoning.len())].trim_end();
        let thinking = Turn { reasoning: reasoning.to_owned(), ..Turn::default() };

        let tokens = open_thinking_length(&thinking, |turn| format.turn(turn))?;
        Ok(Self { turn: thinking, tokens, is_whole: false })
    }
}

/// The number of tokens of a turn that only thinks, before the tags that close its thinking. Those are
/// left to the policy, which may want to think on.
fn open_thinking_length(turn: &Turn, render: impl Fn(&Turn) -> Result<Tokens>) -> Result<usize> {
    if turn.reasoning.is_empty() {
        return Ok(0);
    }
    // The tags begin where the turn parts from one with more thinking.
    let closed = render(turn)?;
    let continued =
        render(&Turn { reasoning: format!("{} And", turn.reasoning), ..Turn::default() })?;
    let pairs = closed.ids().iter().zip(continued.ids());
    Ok(pairs.take_while(|(first, second)| first == second).count())
}

/// Whether `text` occurs in the turn's thinking, in its content, or in an argument of its calls.
fn mentions(turn: &Turn, text: &str) -> bool {
    let arguments = turn.calls.iter().flat_map(|call| call.arguments.values());
    let mut texts = arguments.filter_map(|value| value.as_str());
    turn.reasoning.contains(text)
        || turn.content.contains(text)
        || texts.any(|it| it.contains(text))
}

impl<'a> Hint<'a> {
    pub fn is_empty(self) -> bool {
        self.tokens == 0 || self.turns.is_empty()
    }

    /// Removes the hint's next turn from it, and renders that turn as the next of `conversation`.
    /// `None` once the hint is used up. The hint ends early if the turn needs more than `room` tokens.
    pub(crate) fn take_turn(
        &mut self,
        conversation: &Conversation,
        format: &ChatFormat,
        room: usize,
    ) -> Result<Option<GivenTurn<'a>>> {
        let Self { turns, tokens } = std::mem::take(self);
        let Some((next, later)) = turns.split_first().filter(|_| tokens > 0) else {
            return Ok(None);
        };

        // In some chat formats, a turn's first tokens depend on what precedes it.
        let render = |turn: &Turn| format.next_turn(conversation, turn);
        let mut ids = render(&next.turn)?.ids().to_vec();
        if next.is_whole && tokens >= next.tokens && ids.len() <= room {
            *self = Self { turns: later, tokens: tokens - next.tokens };
            return Ok(Some(GivenTurn { ids, whole: Some(&next.turn) }));
        }

        // A part of a turn never reaches its stop token.
        let longest =
            if next.is_whole { ids.len() - 1 } else { open_thinking_length(&next.turn, render)? };
        ids.truncate(longest.min(tokens).min(room));
        Ok(Some(GivenTurn { ids, whole: None }))
    }

    /// The hint without the last of the turns that `played` has, and without all that follows it.
    pub(crate) fn before_last_turn_of(self, played: &Conversation) -> Self {
        let turns_played = played.turns().count() - played.given_turns();
        Self { turns: &self.turns[..turns_played.saturating_sub(1)], ..self }
    }
}
