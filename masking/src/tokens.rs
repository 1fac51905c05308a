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
    /// An assistant's turn that is part of the prompt.
    Example,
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
    pub fn name(self) -> &'static str {
        match self {
            Self::Frame => "frame",
            Self::System => "system",
            Self::User => "user",
            Self::ToolResult => "tool_result",
            Self::Example => "example",
            Self::Thinking => "thinking",
            Self::Answer => "answer",
            Self::ToolCall => "tool_call",
            Self::Stop => "stop",
            Self::Sampled => "sampled",
        }
    }

    /// Whether a token of this role is a target of the loss.
    pub fn is_trained(self) -> bool {
        !matches!(self, Self::Frame | Self::System | Self::User | Self::ToolResult | Self::Example)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    ids: Vec<u32>,
    roles: Vec<Role>,
}

impl Tokens {
    pub fn sampled(ids: Vec<u32>) -> Self {
        Self { roles: vec![Role::Sampled; ids.len()], ids }
    }

    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    pub fn roles(&self) -> &[Role] {
        &self.roles
    }

    /// For each id, whether it is a target of the loss.
    pub fn trained(&self) -> impl Iterator<Item = bool> {
        self.roles.iter().map(|role| role.is_trained())
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// The stretches of one role, in order.
    pub fn spans(&self) -> impl Iterator<Item = (Role, Range<usize>)> {
        self.roles.chunk_by(PartialEq::eq).scan(0, |end, span| {
            *end += span.len();
            Some((span[0], *end - span.len()..*end))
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

    /// The ids of the turn that these end with. Empty if they end with context.
    pub(crate) fn last_turn(&self) -> &[u32] {
        let context = self.roles.iter().rposition(|role| !role.is_trained());
        &self.ids[context.map_or(0, |at| at + 1)..]
    }

    /// Makes context of the first `count` turns.
    pub(crate) fn with_given_turns(mut self, count: usize) -> Self {
        let stretches = self.roles.chunk_by_mut(|a, b| a.is_trained() == b.is_trained());
        for turn in stretches.filter(|stretch| stretch[0].is_trained()).take(count) {
            turn.fill(Role::Example);
        }
        self
    }

    pub(crate) fn push(&mut self, id: u32, role: Role) {
        self.ids.push(id);
        self.roles.push(role);
    }
}
