//! The outcome of reading a record: a [`Trace`] with notes on what was lost or repaired, or a
//! [`Rejection`].

use std::collections::BTreeMap;

use crate::files::Place;
use crate::traces::conversation::Conversation;

/// A rejection's detail is truncated to this length.
const MAX_DETAIL_BYTES: usize = 200;

/// A conversation, with its source's format and what was lost or repaired in reading.
#[derive(Clone, Debug)]
pub struct Trace {
    pub conversation: Conversation,
    pub format: Format,
    /// How often each kind of loss or repair occurred.
    pub notes: BTreeMap<Note, usize>,
}

/// The format that a record was recognised as. If a record shows signs of several formats, the
/// variant that is listed last wins, so the order of the variants matters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    /// OpenAI's chat messages, which arc-train's own format also uses.
    #[default]
    OpenAiChat,
    /// Content as a list of `{"type", "value"}` blocks.
    TypedBlocks,
    /// The items of OpenAI's Responses API.
    Responses,
    /// The content blocks of Anthropic's Messages API.
    Anthropic,
    /// `{"from", "value"}` messages.
    ShareGpt,
    /// Tool calls and results in tags inside the text.
    Hermes,
    /// GPT-OSS's raw text.
    Harmony,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::OpenAiChat => "openai-chat",
            Self::TypedBlocks => "typed-blocks",
            Self::Responses => "responses",
            Self::Anthropic => "anthropic",
            Self::ShareGpt => "sharegpt",
            Self::Hermes => "hermes",
            Self::Harmony => "harmony",
        }
    }
}

/// A loss or a repair that did not stop a conversation from being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Note {
    /// Thinking that the provider returned only encrypted.
    EncryptedThinking,
    /// A part of a tool's result that the provider returned only encrypted.
    EncryptedResult,
    /// A `</think>` in the answer of a turn that already had its thinking.
    StrayThinkTag,
    /// A tool call that had to be repaired, because it was not valid JSON of the usual shape.
    MendedCall,
    /// A tool result that answers no call of the turn before it.
    ResultWithoutCall,
    /// An earlier API call in a log was merged into this conversation.
    JoinedCall,
}

impl Note {
    pub fn name(self) -> &'static str {
        match self {
            Self::EncryptedThinking => "encrypted thinking lost",
            Self::EncryptedResult => "encrypted tool results lost",
            Self::StrayThinkTag => "stray </think> removed",
            Self::MendedCall => "tool calls mended",
            Self::ResultWithoutCall => "results without a call",
            Self::JoinedCall => "earlier API calls joined",
        }
    }
}

/// Why a record is not used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    /// A short category. Reports count rejections by category.
    pub reason: &'static str,
    /// What exactly is wrong with this record.
    pub detail: String,
}

impl Rejection {
    /// The reason given for a record that breaks the rules of its format.
    pub const BROKEN: &str = "broken record";

    /// `detail` may quote the record, so a long `detail` is truncated.
    pub fn new(reason: &'static str, detail: impl Into<String>) -> Self {
        let mut detail = detail.into();
        detail.truncate(detail.floor_char_boundary(MAX_DETAIL_BYTES));
        Self { reason, detail }
    }

    /// Rejects a record that breaks the rules of its format.
    pub fn broken(detail: impl Into<String>) -> Self {
        Self::new(Self::BROKEN, detail)
    }

    /// Rejects a record with a turn that the model did not finish. Training on such a turn would
    /// teach the model to stop in mid-sentence.
    pub fn cut_off(detail: impl Into<String>) -> Self {
        Self::new("cut off", detail)
    }

    /// Rejects a valid record that cannot be trained on faithfully, such as one with a picture.
    pub(crate) fn unsupported(detail: impl Into<String>) -> Self {
        Self::new("unsupported content", detail)
    }
}

/// One conversation of a file, or the reason why a record was rejected.
#[derive(Debug)]
pub struct Entry {
    /// The file and line of the conversation's first record.
    pub place: Place,
    pub trace: Result<Trace, Rejection>,
}
