//! TensorBoard's event files, for scalars only: protocol buffers in TFRecord frames.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use crc::{CRC_32_ISCSI, Crc};
use prost::Message;

const CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
/// The status of a `SessionLog`.
const START: i32 = 1;

/// The fields that we use of TensorBoard's `event.proto` and `summary.proto`.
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
    /// A `SessionLog`, whose first field is its status, is encoded as a wrapped `int32` is.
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
    /// A new file, whose name sorts after those before it. With `restart`, TensorBoard forgets
    /// what they hold from that step on.
    pub(crate) fn create(folder: &Path, restart: Option<u64>) -> Result<Self> {
        let (time, process) = (SystemTime::UNIX_EPOCH.elapsed()?, std::process::id());
        let (seconds, micros) = (time.as_secs(), time.subsec_micros());
        let path = folder.join(format!("events.out.tfevents.{seconds}.{micros:06}.{process}"));
        let file = fs::create_dir_all(folder).and_then(|()| File::create(&path));
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        let mut events = Self { file, path };
        events.write(Event { file_version: "brain.Event:2".to_owned(), ..Event::default() })?;
        if let Some(step) = restart {
            events.write(Event { step, session_status: Some(START), ..Event::default() })?;
        }
        Ok(events)
    }

    pub(crate) fn add(&mut self, step: u64, value: Vec<Scalar>) -> Result<()> {
        self.write(Event { step, summary: Some(Summary { value }), ..Event::default() })
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let wall_time = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
        let event = Event { wall_time, ..event }.encode_to_vec();
        let length = (event.len() as u64).to_le_bytes();
        let frame = [&length[..], &checksum(&length), &event, &checksum(&event)].concat();
        self.file.write_all(&frame).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// TFRecord masks its checksums in this way.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    CRC.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
