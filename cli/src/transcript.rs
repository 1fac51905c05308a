//! Draws an episode in a terminal while it is being played.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use arc_data::files::printable;
use arc_data::traces::Message;
use arc_jobs::Happening;

const MODEL: &str = "model";

/// Starts every line with its speaker's name, so that one speaker's text cannot pass for another's.
#[derive(Default)]
pub(crate) struct Transcript {
    /// The speaker of the unfinished line, or `None` at the start of a line.
    line_speaker: Option<&'static str>,
}

impl Transcript {
    pub(crate) fn draw(&mut self, happening: Happening) -> String {
        let (speaker, style, text) = match happening {
            Happening::Writes(text) => (MODEL, Style::new().bold(), text),
            Happening::Reads(Message::Tool(result)) => {
                ("tool", AnsiColor::Yellow.on_default(), &result.content[..])
            }
            Happening::Reads(Message::User(text) | Message::System(text)) => {
                ("user", Style::new().dimmed(), &text[..])
            }
            Happening::Reads(Message::Assistant(_)) => return String::new(),
        };

        // The model's turn arrives in pieces. Any other message is whole, and starts a new line.
        let mut drawn = String::new();
        let continues_line = speaker == MODEL && self.line_speaker == Some(MODEL);
        if !continues_line {
            drawn += self.end_line();
        }

        for line in printable(text).split_inclusive('\n') {
            if self.line_speaker.is_none() {
                let _ = write!(drawn, "{speaker:>5} │ ");
            }
            let _ = write!(drawn, "{style}{line}{style:#}");
            self.line_speaker = if line.ends_with('\n') { None } else { Some(speaker) };
        }
        drawn
    }

    /// Returns a newline if a line is unfinished. Print it before printing anything else.
    pub(crate) fn end_line(&mut self) -> &'static str {
        if self.line_speaker.take().is_some() { "\n" } else { "" }
    }
}
