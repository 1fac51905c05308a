//! Token ids with a role for each. The roles give the loss mask.

use std::ops::Range;

/// Where a token came from, which decides whether it is trained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Headers, the wrapper of tool results, and the ends of messages that the model did not write.
    Frame,
    /// The system prompt and the tool schemas.
    System,
    User,
    ToolResult,
    /// An assistant turn that is part of the prompt, such as a few-shot example.
    Example,
    /// The start of a known solution, which an episode is given in place of its own first tokens.
    Hint,
    /// The thinking block, with its tags.
    Thinking,
    Answer,
    /// A tool call, with its tags.
    ToolCall,
    /// The token that ends an assistant turn.
    Stop,
    /// Written by a sampler, and kept exactly as it was sampled.
    Sampled,
}

impl Role {
    /// The role's name in JSON output.
    pub fn name(self) -> &'static str {
        match self {
            Self::Frame => "frame",
            Self::System => "system",
            Self::User => "user",
            Self::ToolResult => "tool_result",
            Self::Example => "example",
            Self::Hint => "hint",
            Self::Thinking => "thinking",
            Self::Answer => "answer",
            Self::ToolCall => "tool_call",
            Self::Stop => "stop",
            Self::Sampled => "sampled",
        }
    }

    /// Whether a token of this role is a target of the loss.
    pub fn is_trained(self) -> bool {
        matches!(self, Self::Thinking | Self::Answer | Self::ToolCall | Self::Stop | Self::Sampled)
    }

    /// Whether a token of this role is part of a turn that follows the prompt.
    pub fn is_completion(self) -> bool {
        self.is_trained() || self == Self::Hint
    }
}

/// A sequence of token ids, with one role for each id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    ids: Vec<u32>,
    roles: Vec<Role>,
}

impl Tokens {
    /// Ids that a sampler wrote. All of them are trained.
    pub fn sampled(ids: Vec<u32>) -> Self {
        Self { roles: vec![Role::Sampled; ids.len()], ids }
    }

    /// Ids of a known solution. None of them is trained.
    pub fn hint(ids: Vec<u32>) -> Self {
        Self { roles: vec![Role::Hint; ids.len()], ids }
    }

    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    pub fn roles(&self) -> &[Role] {
        &self.roles
    }

    /// The loss mask: for each id, whether it is a target of the loss. The mask is not shifted.
    pub fn trained(&self) -> impl Iterator<Item = bool> {
        self.roles.iter().map(|role| role.is_trained())
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// Each run of tokens with the same role, in order.
    pub fn spans(&self) -> impl Iterator<Item = (Role, Range<usize>)> {
        let mut end = 0;
        self.roles.chunk_by(PartialEq::eq).map(move |run| {
            let start = end;
            end += run.len();
            (run[0], start..end)
        })
    }

    pub fn append(&mut self, more: Tokens) {
        self.ids.extend(more.ids);
        self.roles.extend(more.roles);
    }

    pub fn truncate(&mut self, len: usize) {
        self.ids.truncate(len);
        self.roles.truncate(len);
    }

    /// The ids of the final turn. Empty if the sequence ends with context.
    pub(crate) fn last_turn(&self) -> &[u32] {
        let last_of_context = self.roles.iter().rposition(|role| !role.is_completion());
        let start = last_of_context.map_or(0, |index| index + 1);
        &self.ids[start..]
    }

    /// The ids of each trained turn, in order.
    pub(crate) fn trained_turns(&self) -> Vec<&[u32]> {
        let mut turns = Vec::new();
        let mut start = 0;
        for run in self.roles.chunk_by(|a, b| a.is_trained() == b.is_trained()) {
            let end = start + run.len();
            if run[0].is_trained() {
                turns.push(&self.ids[start..end]);
            }
            start = end;
        }
        turns
    }

    /// Masks the first `count` turns out of the loss, by giving them the role [`Role::Example`].
    pub(crate) fn with_given_turns(mut self, count: usize) -> Self {
        let runs = self.roles.chunk_by_mut(|a, b| a.is_trained() == b.is_trained());
        let turns = runs.filter(|run| run[0].is_trained());
        for turn in turns.take(count) {
            turn.fill(Role::Example);
        }
        self
    }

    pub(crate) fn push(&mut self, id: u32, role: Role) {
        self.ids.push(id);
        self.roles.push(role);
    }
}
