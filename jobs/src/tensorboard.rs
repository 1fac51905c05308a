//! TensorBoard's event files, for scalars only: protocol buffers in TFRecord frames. The numbers
//! of the fields are those of its `event.proto` and `summary.proto`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use crc::{CRC_32_ISCSI, Crc};

const CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

const EVENT_TIME: u8 = 1;
const EVENT_STEP: u8 = 2;
const EVENT_FILE_VERSION: u8 = 3;
const EVENT_SUMMARY: u8 = 5;
const EVENT_SESSION_LOG: u8 = 7;
const SESSION_STATUS: u8 = 1;
const STATUS_START: u64 = 1;
const SUMMARY_VALUE: u8 = 1;
const VALUE_TAG: u8 = 1;
const VALUE_SCALAR: u8 = 2;

pub(crate) struct EventFile {
    file: File,
    path: PathBuf,
}

impl EventFile {
    /// A new file, whose name sorts after those before it. With `restart`, TensorBoard forgets
    /// what they hold from that step on.
    pub(crate) fn create(folder: &Path, restart: Option<u64>) -> Result<Self> {
        let (time, process) = (now(), std::process::id());
        let (seconds, micros) = (time.as_secs(), time.subsec_micros());
        let path = folder.join(format!("events.out.tfevents.{seconds}.{micros:06}.{process}"));
        let file = fs::create_dir_all(folder).and_then(|()| File::create(&path));
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        let mut events = Self { file, path };
        events.write(0, bytes(EVENT_FILE_VERSION, b"brain.Event:2"))?;
        if let Some(step) = restart {
            events.write(step, bytes(EVENT_SESSION_LOG, &number(SESSION_STATUS, STATUS_START)))?;
        }
        Ok(events)
    }

    pub(crate) fn add(
        &mut self,
        step: u64,
        all: impl Iterator<Item = (String, f32)>,
    ) -> Result<()> {
        let value = |(tag, scalar): (String, f32)| {
            let fields =
                [bytes(VALUE_TAG, tag.as_bytes()), fixed(VALUE_SCALAR, scalar.to_le_bytes())];
            bytes(SUMMARY_VALUE, &fields.concat())
        };
        self.write(step, bytes(EVENT_SUMMARY, &all.flat_map(value).collect::<Vec<u8>>()))
    }

    fn write(&mut self, step: u64, content: Vec<u8>) -> Result<()> {
        let time = fixed(EVENT_TIME, now().as_secs_f64().to_le_bytes());
        let event = [time, number(EVENT_STEP, step), content].concat();
        let length = (event.len() as u64).to_le_bytes();
        let frame = [&length[..], &checksum(&length), &event, &checksum(&event)].concat();
        self.file.write_all(&frame).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// TFRecord masks its checksums in this way.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    CRC.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn number(field: u8, value: u64) -> Vec<u8> {
    [vec![field << 3], varint(value)].concat()
}

/// A field of four or eight bytes.
fn fixed<const N: usize>(field: u8, value: [u8; N]) -> Vec<u8> {
    [&[field << 3 | if N == 8 { 1 } else { 5 }], &value[..]].concat()
}

fn bytes(field: u8, value: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2], &varint(value.len() as u64)[..], value].concat()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}
