//! `logs/STAGE.log`: what a command said, with the time, and how it ended.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use arc_data::files::printable;
use arc_model::catch_failure;
use parking_lot::Mutex;

use crate::folder::RunFolder;
use crate::progress::Event;

const BETWEEN_PROGRESS_LINES: Duration = Duration::from_secs(60);

struct Log {
    run: PathBuf,
    stage: &'static str,
    /// Lines wait here until the run folder exists, so that a refused command makes none.
    unwritten: String,
    last_progress: Instant,
}

impl RunFolder<'_> {
    pub fn logged<T>(&self, stage: &'static str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let log = Log {
            run: self.dir().to_owned(),
            stage,
            unwritten: String::new(),
            last_progress: Instant::now(),
        };
        let (log, version) = (Arc::new(Mutex::new(log)), env!("CARGO_PKG_VERSION"));
        log.lock().write(&format!("arc-train {version} starts, as process {}", std::process::id()));
        let listener = Arc::clone(&log);
        let result =
            self.progress.tee(move |event| listener.lock().record(event), || catch_failure(work));
        log.lock().write(
            &result.as_ref().map_or_else(|error| format!("error: {error:#}"), |_| "done".into()),
        );
        result
    }
}

impl Log {
    fn record(&mut self, event: &Event) {
        match event {
            Event::Begin { title, done, total } => self.write(&format!("{title}: {done}/{total}")),
            Event::Advance { done, status }
                if self.last_progress.elapsed() > BETWEEN_PROGRESS_LINES =>
            {
                self.last_progress = Instant::now();
                self.write(format!("{done} done {status}").trim_end());
            }
            Event::Note(text) => self.write(text),
            Event::Warning(text) => self.write(&format!("warning: {text}")),
            Event::Advance { .. } | Event::End => {}
        }
    }

    /// A log that cannot be written is no reason to stop a job.
    fn write(&mut self, text: &str) {
        let time = httpdate::fmt_http_date(SystemTime::now());
        self.unwritten += &format!("{time}  {}\n", printable(text).replace('\n', "\n    "));
        let folder = self.run.join("logs");
        let _ = fs::create_dir(&folder);
        let file = File::options()
            .append(true)
            .create(true)
            .open(folder.join(format!("{}.log", self.stage)));
        if file.and_then(|mut file| file.write_all(self.unwritten.as_bytes())).is_ok() {
            self.unwritten.clear();
        }
    }
}
