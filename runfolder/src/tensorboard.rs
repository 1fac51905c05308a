//! Writes scalars to TensorBoard's event files, which are protocol buffers in TFRecord frames.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use crc::{CRC_32_ISCSI, Crc};
use prost::Message;

const CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
/// The status of a `SessionLog` that marks a start or a restart of training.
const SESSION_START: i32 = 1;

/// This and the next two messages hold the fields that we need from TensorBoard's `event.proto` and
/// `summary.proto`.
#[derive(Message)]
struct Event {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(uint64, tag = 2)]
    step: u64,
    #[prost(string, tag = 3)]
    file_version: String,
    #[prost(message, tag = 5)]
    summary: Option<Summary>,
    /// Stands in for a `SessionLog`. Its first field is the status, so it has the same encoding as
    /// a wrapped `int32`.
    #[prost(message, tag = 7)]
    session_status: Option<i32>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = 1)]
    value: Vec<Scalar>,
}

#[derive(Message)]
pub(crate) struct Scalar {
    #[prost(string, tag = 1)]
    pub(crate) tag: String,
    #[prost(float, optional, tag = 2)]
    pub(crate) simple_value: Option<f32>,
}

pub(crate) struct EventFile {
    file: File,
    path: PathBuf,
}

impl EventFile {
    /// Creates a file whose name sorts after the folder's earlier files. If `restart` is given,
    /// TensorBoard discards the earlier files' points from that step on.
    pub(crate) fn create(folder: &Path, restart: Option<u64>) -> Result<Self> {
        let time = SystemTime::UNIX_EPOCH.elapsed()?;
        let seconds = time.as_secs();
        let micros = time.subsec_micros();
        let process = std::process::id();
        let path = folder.join(format!("events.out.tfevents.{seconds}.{micros:06}.{process}"));
        let file = fs::create_dir_all(folder).and_then(|()| File::create(&path));
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;

        let mut events = Self { file, path };
        events.write(Event { file_version: "brain.Event:2".to_owned(), ..Event::default() })?;
        if let Some(step) = restart {
            events.write(Event {
                step,
                session_status: Some(SESSION_START),
                ..Event::default()
            })?;
        }
        Ok(events)
    }

    pub(crate) fn add(&mut self, step: u64, scalars: Vec<Scalar>) -> Result<()> {
        let summary = Some(Summary { value: scalars });
        self.write(Event { step, summary, ..Event::default() })
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let wall_time = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
        let event = Event { wall_time, ..event }.encode_to_vec();
        let length = (event.len() as u64).to_le_bytes();
        let frame = [&length[..], &checksum(&length), &event, &checksum(&event)].concat();
        self.file.write_all(&frame).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// TFRecord's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    CRC.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
