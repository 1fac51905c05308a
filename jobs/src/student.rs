//! A checkpoint as the student of `eval`, `solve` and `submit`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::LoraSettings;
use arc_runfolder::RunFolder;
use arc_settings::Purpose;

use crate::setup::{Inference, Starting, Workers};

/// `first` is the adapter that will be published first.
pub(crate) fn start_student<'a>(
    workers: Workers<'a>,
    run: RunFolder,
    first: Option<&Path>,
) -> Result<Box<dyn Inference<'a> + 'a>> {
    begin_student(workers, first)?.finish(None, serving_folder(run))
}

pub(crate) fn begin_student<'a>(
    workers: Workers<'a>,
    first: Option<&Path>,
) -> Result<Starting<'a>> {
    workers.check_sampling(Purpose::Eval)?;
    let (usual, first) = (workers.config().lora, first.map(LoraSettings::of_adapter).transpose()?);
    let largest = first.filter(|lora| lora.rank > usual.rank).unwrap_or(usual);
    workers.start_inference(Purpose::Eval, largest)
}

pub(crate) fn serving_folder(run: RunFolder) -> PathBuf {
    run.dir().join("servers/adapters")
}

/// The bytes of one of an adapter's files, for a fingerprint.
pub(crate) fn read_adapter_file(folder: &Path, name: &str) -> Result<Vec<u8>> {
    let path = folder.join(name);
    fs::read(&path).map_err(|cause| {
        bad_input(format!("cannot read {}: {cause}", path.display()), "restore it")
    })
}

/// Has it sample with the adapter in that folder, or with the base.
pub(crate) fn publish(
    student: &mut dyn Inference,
    run: RunFolder,
    folder: Option<&Path>,
) -> Result<()> {
    let read = |folder| run.open_adapter(folder).and_then(|_| student.read_adapter(folder));
    let adapter = folder.map(read).transpose()?;
    student.publish(0, adapter.as_ref())
}
