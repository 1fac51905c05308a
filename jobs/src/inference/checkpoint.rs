//! Samples from a stored checkpoint, for `eval`, `solve` and `submit`. The model that is sampled is
//! called the student, as opposed to a teacher.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::LoraSettings;
use arc_runfolder::RunFolder;
use arc_settings::Purpose;

use super::sampler::Inference;
use super::starting::{Starting, check_sampling, start_inference};
use crate::job::Job;

/// Starts a sampler that samples as `[eval]` says. `first` is the adapter that will be published first.
pub(crate) fn start_student<'a>(
    job: &'a Job,
    first: Option<&Path>,
) -> Result<Box<dyn Inference<'a> + 'a>> {
    begin_student(job, first)?.finish(None, serving_folder(job.run_folder()))
}

/// The first half of [`start_student`], for a caller that loads a trainer's model meanwhile.
pub(crate) fn begin_student<'a>(job: &'a Job, first: Option<&Path>) -> Result<Starting<'a>> {
    check_sampling(job, Purpose::Eval)?;

    // Servers must be launched with room for the adapter of the highest rank.
    let configured = job.config.lora.size();
    let of_first = first.map(LoraSettings::of_adapter).transpose()?;
    let largest = of_first.filter(|lora| lora.rank > configured.rank).unwrap_or(configured);
    start_inference(job, Purpose::Eval, largest)
}

/// Where adapters are written for the servers to load.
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

/// Has `student` sample with the adapter in `folder`, or without a folder with the base model.
pub(crate) fn publish(
    student: &mut dyn Inference,
    run: RunFolder,
    folder: Option<&Path>,
) -> Result<()> {
    let Some(folder) = folder else { return student.publish(0, None) };
    run.open_adapter(folder)?;
    let adapter = student.read_adapter(folder)?;
    student.publish(0, Some(&adapter))
}
