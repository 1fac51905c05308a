//! A job's progress: a bar on a terminal, and a line now and then in a log.

use arc_runfolder::Event;
use arc_runfolder::Progress;
use std::io::IsTerminal;
use std::path::Path;
use std::time::{Duration, Instant};

use arc_data::files::printable;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

use crate::events::{self, ProgressSender};
use crate::terminal;

const BAR: &str = "{prefix:.bold} {bar:24.cyan/blue} {pos}/{len} {elapsed}, {eta} left  {wide_msg}";
const BETWEEN_LOG_LINES: Duration = Duration::from_secs(20);

struct Display {
    bar: ProgressBar,
    last_line: Instant,
    /// Takes the place of the bar for a Python caller.
    sender: Option<ProgressSender>,
}

/// For a job whose run folder is `run`.
pub(crate) fn on_stderr(run: &Path) -> Progress {
    let sender = events::are_wanted().then(|| ProgressSender::new(run.to_owned()));
    let display = Display { bar: ProgressBar::hidden(), last_line: Instant::now(), sender };
    let display = Mutex::new(display);
    Progress::new(move |event| display.lock().show(event))
}

impl Display {
    fn show(&mut self, event: Event) {
        if self.sender.as_mut().is_some_and(|sender| sender.send(&event)) {
            return;
        }
        match event {
            Event::Begin { title, done, total } => {
                let style = ProgressStyle::with_template(BAR).expect("the template is valid");
                self.bar = ProgressBar::new(total)
                    .with_style(style)
                    .with_prefix(printable(&title).into_owned())
                    .with_position(done)
                    .with_finish(ProgressFinish::AndClear);
                self.bar.reset_eta();
                if std::io::stderr().is_terminal() {
                    self.bar.enable_steady_tick(Duration::from_secs(1));
                }
                self.last_line = Instant::now();
            }
            Event::Advance { done, status } => {
                self.bar.set_message(status);
                self.bar.set_position(done);
                let is_due = self.last_line.elapsed() > BETWEEN_LOG_LINES;
                if self.bar.is_hidden() && is_due && Some(done) != self.bar.length() {
                    self.log();
                }
            }
            Event::End => {
                self.log();
                self.bar = ProgressBar::hidden();
            }
            Event::Note(text) => self.bar.suspend(|| terminal::note(&text)),
            Event::Warning(text) => self.bar.suspend(|| terminal::warn(&text)),
        }
    }

    fn log(&mut self) {
        let bar = &self.bar;
        let (done, total) = (bar.position(), bar.length().unwrap_or(0));
        let (title, seconds, status) = (bar.prefix(), bar.elapsed().as_secs(), bar.message());
        let line = format!("{title}: {done}/{total} in {seconds} s, {status}");
        bar.suspend(|| terminal::note(line.trim_end_matches([',', ' '])));
        self.last_line = Instant::now();
    }
}
