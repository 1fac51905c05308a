//! Loads the base model, on this process and on the other ranks of a job.

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::{Decoder, KernelChoice, ModelConfig, OutOfMemory, Runtime};
use arc_runfolder::BaseModel;
use arc_trainer::Passes;
use arc_trainer::ranks::{Collective, RankModels, WorkerGroup, follow_leader};

use crate::hardware::Hardware;
use crate::job::Job;
use crate::signals::catch_signals;

/// Loads the model on every rank, and returns the copy of rank 0.
///
/// The built-in sampler needs all the weights on each rank. Unless the model `also_samples`, the ranks
/// may shard them.
pub(crate) fn load_decoder(job: &Job, also_samples: bool) -> Result<Decoder> {
    Ok(load_models(job, also_samples)?.student)
}

/// As [`load_decoder`], with the teacher's model too if the job has one.
pub(crate) fn load_models(job: &Job, also_samples: bool) -> Result<RankModels> {
    // The weights are downloaded here, once, and not by every rank.
    job.model.weights_folder()?;
    job.separate_teacher().map(BaseModel::weights_folder).transpose()?;
    announce_model(job);

    let followers = &job.host.followers;
    let shards = if also_samples { 1 } else { Hardware::of(job).shards(followers.ranks()) };
    followers.load(shards > 1, || load_on_this_rank(job, shards))
}

/// The ranks as one, for passes over the result of [`load_decoder`].
pub(crate) fn worker_group<'a>(job: &'a Job, decoder: &'a Decoder) -> WorkerGroup<'a> {
    let passes = Passes { decoder, settings: job.config.trainer };
    WorkerGroup { passes, followers: &job.host.followers }
}

/// The whole life of a rank other than 0: it does what rank 0 asks, until rank 0's command ends.
pub fn follow(job: &Job, collective: &dyn Collective) -> Result<()> {
    let load = |is_sharded| {
        let models = load_on_this_rank(job, if is_sharded { collective.size() } else { 1 })?;
        catch_signals(job)?;
        Ok(models)
    };
    let signal = || job.cancellation.signal().unwrap_or(0);
    follow_leader(collective, job.config.trainer, load, signal)
}

fn announce_model(job: &Job) {
    let model = &job.model;
    let name = &model.settings.name;
    let millions = model.shape.parameters() as f64 / 1e6;
    let runtime = Hardware::of(job).runtime();
    let others = match job.host.followers.ranks() {
        1 => String::new(),
        ranks => format!(", as the first of {ranks} ranks"),
    };

    let progress = &job.host.progress;
    progress.note(format!("{name}: {millions:.0}M parameters, {runtime}{others}"));
    progress.note(format!("the back end is {}, as {}", model.backend(), model.backend_reason));
    if let Some(teacher) = job.separate_teacher() {
        let name = &teacher.settings.name;
        let millions = teacher.shape.parameters() as f64 / 1e6;
        let backend = teacher.backend();
        progress.note(format!(
            "the teacher {name}: {millions:.0}M parameters, on the {backend} back end"
        ));
    }
}

fn load_on_this_rank(job: &Job, shards: usize) -> Result<RankModels> {
    let load = |model: &BaseModel, shards: usize, what: &str| {
        read_weights(job, model, shards).map_err(|error| match OutOfMemory::of_error(&error) {
            Some(cause) => cause.context(format!("cannot load {what}")),
            None => error,
        })
    };
    let student = load(&job.model, shards, "the model")?;
    let teacher = job.separate_teacher().map(|teacher| load(teacher, 1, "the teacher"));
    Ok(RankModels { student, teacher: teacher.transpose()? })
}

fn read_weights(job: &Job, model: &BaseModel, shards: usize) -> Result<Decoder> {
    let folder = model.weights_folder()?;
    let shape = model.shape.clone().sharded(shards);
    let runtime = start_runtime(job, &shape)?;
    let (decoder, loaded) = Decoder::load_on_backend(&folder, shape, runtime, model.transformers)?;

    let progress = &job.host.progress;
    for warning in loaded.warnings {
        progress.warn(warning);
    }
    if shards > 1 {
        let whole_bytes = model.shape.parameters() * runtime.bytes_per_number() as u64;
        let share = 100.0 * loaded.held_bytes as f64 / whole_bytes as f64;
        progress.note(format!("FSDP2: this rank holds {share:.0}% of the weights"));
    }
    Ok(decoder)
}

/// Loads the kernels, tries them on the device, and sets the memory that training may fill.
fn start_runtime(job: &Job, shape: &ModelConfig) -> Result<Runtime> {
    let hardware = Hardware { shape, ..Hardware::of(job) };
    let free_bytes = job.free_gpu_bytes();
    let progress = &job.host.progress;

    let mut runtime = hardware.runtime();
    if runtime.uses_triton()
        && let Err(cause) = (job.host.plugins.load_triton)(!runtime.is_gpu())
    {
        let message = format!("cannot load the Triton kernels: {cause:#}");
        if job.model.settings.kernels == KernelChoice::Triton {
            return Err(bad_input(message, "install `triton`, or leave out `model.kernels`"));
        }
        progress.warn(format!("{message}; libtorch's plain operators are slower"));
        runtime = runtime.without_kernels();
    }

    let runtime = runtime.with_graphs(job.host.plugins.capture).verified(shape, progress.warner());
    Ok(runtime.with_memory_budget(hardware.memory_budget(runtime, free_bytes)))
}
