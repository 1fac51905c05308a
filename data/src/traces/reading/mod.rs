//! Streams files into traces. A batch of records is parsed and converted on all cores; only the
//! joining of neighbouring records runs in order. Memory depends on the batch, not on the file.

mod chains;
mod neighbours;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::sync_channel;

use anyhow::Result;
use rayon::prelude::*;
use serde_json::Value;

use self::chains::{Chains, Link};
use self::neighbours::{Neighbours, Whole};
use crate::files::{Record, data_files, read_records, read_text, starts_with_text};
use crate::traces::conversation::{Conversation, Message};
use crate::traces::formats::{
    Histories, Read, Shape, UNREAD_FIELDS, is_harmony, read_record, shape_of,
};
use crate::traces::trace::{Entry, Rejection, Trace};

/// A batch ends when it reaches either of these.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_RECORDS: usize = 512;

/// A user's function from a record to one that we can read, or to the reason why it is left out.
pub type Converter = Arc<dyn Fn(&Value) -> Result<Value, Rejection> + Send + Sync>;

/// How to read ambiguous records.
#[derive(Clone, Default)]
pub struct ReadOptions {
    /// The field that holds the messages, with dots for nested ones. Found by itself if not given.
    pub messages_field: Option<String>,
    /// New names for tools, in calls and schemas alike.
    pub rename_tools: BTreeMap<String, String>,
    /// Fields whose names suggest that they decide what is trained, and that do not.
    pub harmless_fields: Vec<String>,
    /// Each record goes through it first.
    pub convert: Option<Converter>,
}

/// Reads files and folders in any known format, and hands the entries to `take` in batches.
/// All paths are checked before anything is read.
pub fn read_traces(
    paths: &[PathBuf],
    options: &ReadOptions,
    mut take: impl FnMut(Vec<Entry>) -> Result<()>,
) -> Result<()> {
    let files =
        paths.iter().map(|path| data_files(path, &["txt", "traj"])).collect::<Result<Vec<_>>>()?;
    let files = files.iter().flatten().map(|file| (file.as_path(), paths.contains(file)));
    // The next batch is read while this one is consumed.
    let (sender, batches) = sync_channel(0);
    std::thread::scope(|scope| {
        let send = move |mut entries: Vec<Entry>| {
            // The end of a log releases many conversations at once.
            while !entries.is_empty() {
                let rest = entries.split_off(entries.len().min(BATCH_RECORDS));
                sender.send(std::mem::replace(&mut entries, rest))?;
            }
            Ok(())
        };
        let reader = scope.spawn(|| read_batches(files, options, send));
        batches.into_iter().try_for_each(&mut take)?;
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Reads one record that holds a whole conversation, in any known format.
pub fn read_trace(record: &Value) -> Result<Conversation, Rejection> {
    read_record(record, None).trace.map(|trace| trace.conversation)
}

/// Small files share a batch, so that a folder of them uses all cores too.
fn read_batches<'a>(
    files: impl Iterator<Item = (&'a Path, bool)>,
    options: &ReadOptions,
    send: impl Fn(Vec<Entry>) -> Result<()>,
) -> Result<()> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    let mut joiner = Joiner {
        options,
        neighbours: Neighbours::default(),
        histories: Histories::default(),
        chains: Chains::default(),
    };
    for (file, was_named) in files {
        for record in records_of(file, was_named)? {
            bytes += record.size();
            batch.push(record);
            if bytes >= BATCH_BYTES || batch.len() >= BATCH_RECORDS {
                send(joiner.convert(std::mem::take(&mut batch), false))?;
                bytes = 0;
            }
        }
    }
    send(joiner.convert(batch, true))
}

fn records_of(file: &Path, was_named: bool) -> Result<Box<dyn Iterator<Item = Record>>> {
    if starts_with_text(file, is_harmony) {
        return Ok(Box::new([Record::from_text(file, &read_text(file)?)].into_iter()));
    }
    // Any other text that lies in a folder is a README or a licence.
    if !was_named && file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("txt")) {
        return Ok(Box::new(std::iter::empty()));
    }
    Ok(Box::new(read_records(file)?))
}

struct Joiner<'a> {
    options: &'a ReadOptions,
    neighbours: Neighbours,
    histories: Histories,
    chains: Chains,
}

impl Joiner<'_> {
    fn convert(&mut self, records: Vec<Record>, is_last: bool) -> Vec<Entry> {
        let parse = |record: Record| {
            let value = record.parse().map(|value| (shape_of(&value), value));
            (record.size(), record.place, value)
        };
        let mut wholes = Vec::new();
        for (size, place, value) in records.into_par_iter().map(parse).collect::<Vec<_>>() {
            match &self.options.convert {
                Some(convert) => {
                    let value =
                        value.map_err(Rejection::broken).and_then(|(_, value)| convert(&value));
                    wholes.push(Whole { place, size, shape: Shape::Conversation, value });
                }
                None => self.neighbours.push(place, size, value, &mut wholes),
            }
        }
        if is_last {
            self.neighbours.flush(&mut wholes);
        }
        for whole in wholes.iter_mut().filter(|whole| whole.shape == Shape::Exchange) {
            if let Ok(record) = &mut whole.value {
                whole.size = self.histories.restore(record, whole.size);
            }
        }

        let read = |Whole { place, size, shape, value }: Whole| {
            let field = self.options.messages_field.as_deref();
            let is_ours = value.as_ref().is_ok_and(|value| value.get("format_version").is_some());
            let Read { mut trace, partial } = match value {
                Ok(value) => read_record(&value, field),
                Err(rejection) => Read { trace: Err(rejection), partial: Vec::new() },
            };
            let messages = trace.as_ref().map_or(&partial, |trace| &trace.conversation.messages);
            let link = Link::of(messages, size, shape == Shape::Exchange);
            if let Ok(trace) = &mut trace {
                rename_tools(&mut trace.conversation, &self.options.rename_tools);
            }
            if !is_ours {
                trace = trace.and_then(|trace| understood(trace, &self.options.harmless_fields));
            }
            (Entry { place, trace }, link)
        };
        let mut entries = Vec::new();
        for (entry, link) in wholes.into_par_iter().map(read).collect::<Vec<_>>() {
            self.chains.push(entry, link, &mut entries);
        }
        if is_last {
            self.chains.flush(&mut entries);
        }
        entries
    }
}

/// Leaves out a trace with a field that might change what is trained, unless that is `harmless`.
fn understood(mut trace: Trace, harmless: &[String]) -> Result<Trace, Rejection> {
    let unread = trace.conversation.metadata.shift_remove(UNREAD_FIELDS).unwrap_or_default();
    let mut names = unread.as_array().into_iter().flatten().filter_map(Value::as_str);
    let Some(name) = names.find(|name| !harmless.iter().any(|known| known == name)) else {
        return Ok(trace);
    };
    let detail = format!(
        "`{name}` may decide what is trained; if it does not, name it in `sft.harmless_fields` or \
         --harmless-field"
    );
    Err(Rejection::new("unknown field", detail))
}

fn rename_tools(conversation: &mut Conversation, names: &BTreeMap<String, String>) {
    if !names.is_empty()
        && let Ok(mut earlier) = conversation.earlier_segments()
    {
        earlier.iter_mut().for_each(|segment| rename_tools(segment, names));
        conversation.set_earlier_segments(&earlier);
    }
    for tool in &mut conversation.tools {
        if let Some(name) = tool["function"]["name"].as_str().and_then(|name| names.get(name)) {
            tool["function"]["name"] = name.as_str().into();
        }
    }
    for message in &mut conversation.messages {
        let Message::Assistant(turn) = message else { continue };
        for call in &mut turn.calls {
            if let Some(name) = names.get(&call.name) {
                call.name.clone_from(name);
            }
        }
    }
}
