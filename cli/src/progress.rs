//! Shows a job's progress on stderr: as a bar on a terminal, as occasional lines in a log, and as
//! events for a Python caller.

use std::io::IsTerminal;
use std::path::Path;
use std::time::{Duration, Instant};

use arc_data::files::printable;
use arc_runfolder::{Event, Progress};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

use crate::events::{self, ProgressSender};
use crate::terminal;

const BAR_TEMPLATE: &str =
    "{prefix:.bold} {bar:24.cyan/blue} {pos}/{len} {elapsed}, {eta} left  {wide_msg}";
const LOG_INTERVAL: Duration = Duration::from_secs(20);

pub(crate) fn on_stderr(run_dir: &Path) -> Progress {
    let sender = events::are_enabled().then(|| ProgressSender::new(run_dir.to_owned()));
    let display =
        ProgressDisplay { bar: ProgressBar::hidden(), last_logged: Instant::now(), sender };
    let display = Mutex::new(display);
    Progress::new(move |event| display.lock().show(event))
}

struct ProgressDisplay {
    /// indicatif hides the bar if stderr is not a terminal, but the bar still keeps the counts.
    bar: ProgressBar,
    last_logged: Instant,
    /// Takes the place of the bar for a Python caller.
    sender: Option<ProgressSender>,
}

impl ProgressDisplay {
    fn show(&mut self, event: Event) {
        let was_sent = self.sender.as_mut().is_some_and(|sender| sender.send(&event));
        if was_sent {
            return;
        }

        match event {
            Event::Begin { title, done, total } => self.begin(&title, done, total),
            Event::Advance { done, status } => self.advance(done, status),
            Event::End => {
                self.log_line();
                self.bar = ProgressBar::hidden();
            }
            Event::Note(text) => self.bar.suspend(|| terminal::note(&text)),
            Event::Warning(text) => self.bar.suspend(|| terminal::warn(&text)),
        }
    }

    fn begin(&mut self, title: &str, done: u64, total: u64) {
        let style = ProgressStyle::with_template(BAR_TEMPLATE).expect("the template is valid");
        self.bar = ProgressBar::new(total)
            .with_style(style)
            .with_prefix(printable(title).into_owned())
            .with_position(done)
            .with_finish(ProgressFinish::AndClear);

        // Work that was done before a resume must not count towards the speed.
        self.bar.reset_eta();
        if std::io::stderr().is_terminal() {
            self.bar.enable_steady_tick(Duration::from_secs(1));
        }
        self.last_logged = Instant::now();
    }

    fn advance(&mut self, done: u64, status: String) {
        self.bar.set_message(status);
        self.bar.set_position(done);

        // The final count is logged by `Event::End`.
        let is_final = self.bar.length() == Some(done);
        let is_due = self.last_logged.elapsed() > LOG_INTERVAL;
        if self.bar.is_hidden() && is_due && !is_final {
            self.log_line();
        }
    }

    fn log_line(&mut self) {
        let title = self.bar.prefix();
        let done = self.bar.position();
        let total = self.bar.length().unwrap_or(0);
        let seconds = self.bar.elapsed().as_secs();
        let status = self.bar.message();

        let line = format!("{title}: {done}/{total} in {seconds} s, {status}");
        // An empty status would leave a comma at the end.
        let line = line.trim_end_matches([',', ' ']);
        self.bar.suspend(|| terminal::note(line));
        self.last_logged = Instant::now();
    }
}
