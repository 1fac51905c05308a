//! Writes `logs/STAGE.log` in the run folder: a command's messages with their times, and how it
//! ended.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use arc_data::files::printable;
use arc_model::catch_failure;
use parking_lot::Mutex;

use crate::folder::RunFolder;
use crate::progress::Event;

const PROGRESS_LINE_INTERVAL: Duration = Duration::from_secs(60);

struct Log {
    run_dir: PathBuf,
    stage: &'static str,
    /// Lines wait here until the run folder exists, so that a refused command does not create the
    /// folder.
    unwritten: String,
    last_progress: Instant,
}

impl RunFolder<'_> {
    /// Runs `work`, and copies its progress events and its outcome to the stage's log.
    pub fn logged<T>(&self, stage: &'static str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let log = Arc::new(Mutex::new(Log {
            run_dir: self.dir().to_owned(),
            stage,
            unwritten: String::new(),
            last_progress: Instant::now(),
        }));
        let version = env!("CARGO_PKG_VERSION");
        log.lock().write(&format!("arc-train {version} starts, as process {}", std::process::id()));

        let listener = Arc::clone(&log);
        let result =
            self.progress.tee(move |event| listener.lock().record(event), || catch_failure(work));

        match &result {
            Ok(_) => log.lock().write("done"),
            Err(error) => log.lock().write(&format!("error: {error:#}")),
        }
        result
    }
}

impl Log {
    fn record(&mut self, event: &Event) {
        match event {
            Event::Begin { title, done, total } => self.write(&format!("{title}: {done}/{total}")),
            Event::Advance { done, status }
                if self.last_progress.elapsed() > PROGRESS_LINE_INTERVAL =>
            {
                self.last_progress = Instant::now();
                self.write(format!("{done} done {status}").trim_end());
            }
            Event::Note(text) => self.write(text),
            Event::Warning(text) => self.write(&format!("warning: {text}")),
            Event::Advance { .. } | Event::End => {}
        }
    }

    /// Appends an entry. Errors are ignored, because a log that cannot be written should not stop a
    /// job.
    fn write(&mut self, text: &str) {
        let time = httpdate::fmt_http_date(SystemTime::now());
        self.unwritten += &format!("{time}  {}\n", printable(text).replace('\n', "\n    "));
        if self.flush().is_ok() {
            self.unwritten.clear();
        }
    }

    fn flush(&self) -> io::Result<()> {
        // Unlike `create_dir_all`, this does not create the run folder.
        let folder = self.run_dir.join("logs");
        let _ = fs::create_dir(&folder);

        let path = folder.join(format!("{}.log", self.stage));
        let mut file = File::options().append(true).create(true).open(path)?;
        file.write_all(self.unwritten.as_bytes())
    }
}
