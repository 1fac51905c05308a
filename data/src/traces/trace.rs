use std::collections::BTreeMap;

use crate::files::Place;
use crate::traces::conversation::Conversation;

/// A conversation, and what was noticed while reading it.
#[derive(Clone, Debug)]
pub struct Trace {
    pub conversation: Conversation,
    pub format: Format,
    pub notes: BTreeMap<Note, usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    /// OpenAI's chat messages, which ours are too.
    #[default]
    OpenAiChat,
    /// Content as a list of `{"type", "value"}` blocks.
    TypedBlocks,
    Responses,
    Anthropic,
    /// `{"from", "value"}` messages.
    ShareGpt,
    /// Calls and results in tags inside the text.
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

/// Something that was lost or repaired in a conversation that was still read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Note {
    EncryptedThinking,
    /// A part of a tool's result that the provider returned only encrypted.
    EncryptedResult,
    /// A `</think>` in the answer of a turn that already had its thinking.
    StrayThinkTag,
    /// A call that was not valid JSON of the usual shape.
    MendedCall,
    ResultWithoutCall,
    /// An earlier API call of the same conversation.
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
    /// The kind of reason, by which rejections are counted.
    pub reason: &'static str,
    /// What exactly is wrong with this record.
    pub detail: String,
}

impl Rejection {
    /// The reason given for a record that is not what its format says it should be.
    pub const BROKEN: &str = "broken record";

    /// A long detail, which may quote the record, is cut.
    pub fn new(reason: &'static str, detail: impl Into<String>) -> Self {
        let mut detail = detail.into();
        detail.truncate(detail.floor_char_boundary(200));
        Self { reason, detail }
    }

    pub fn broken(detail: impl Into<String>) -> Self {
        Self::new(Self::BROKEN, detail)
    }

    /// For a turn that did not end by itself. Training it would teach stopping in mid-sentence.
    pub fn cut_off(detail: impl Into<String>) -> Self {
        Self::new("cut off", detail)
    }

    pub(crate) fn unsupported(detail: impl Into<String>) -> Self {
        Self::new("unsupported content", detail)
    }
}

/// One conversation of a file, or the reason why a record is none.
#[derive(Debug)]
pub struct Entry {
    /// Where its first record stands.
    pub place: Place,
    pub trace: Result<Trace, Rejection>,
}
