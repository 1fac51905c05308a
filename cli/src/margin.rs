//! An episode in a terminal, as it is written.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use arc_data::files::printable;
use arc_data::traces::Message;
use arc_jobs::Happening;

/// Starts every line with its speaker's name, so that no text can pass for another's.
#[derive(Default)]
pub(crate) struct Margin {
    /// Who has begun the present line.
    speaker: Option<&'static str>,
}

impl Margin {
    pub(crate) fn draw(&mut self, happening: Happening) -> String {
        let (speaker, style, text) = match happening {
            Happening::Writes(text) => ("model", Style::new().bold(), text),
            Happening::Reads(Message::Tool(result)) => {
                ("tool", AnsiColor::Yellow.on_default(), &result.content[..])
            }
            Happening::Reads(Message::User(text) | Message::System(text)) => {
                ("user", Style::new().dimmed(), &text[..])
            }
            Happening::Reads(Message::Assistant(_)) => return String::new(),
        };
        let mut drawn = String::new();
        if self.speaker.take_if(|last| *last != speaker || speaker != "model").is_some() {
            drawn.push('\n');
        }
        for line in printable(text).split_inclusive('\n') {
            if self.speaker.replace(speaker).is_none() {
                let _ = write!(drawn, "{speaker:>5} │ ");
            }
            let _ = write!(drawn, "{style}{line}{style:#}");
            self.speaker.take_if(|_| line.ends_with('\n'));
        }
        drawn
    }

    /// What ends the present line, so that something else can be printed.
    pub(crate) fn close(&mut self) -> &'static str {
        self.speaker.take().map_or("", |_| "\n")
    }
}
