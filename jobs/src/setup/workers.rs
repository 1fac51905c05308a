//! The ranks of a job: loading the model on each, and stopping them on a signal.

use arc_runfolder::BaseModel;
use arc_runfolder::Progress;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::{
    Adapter, Decoder, Flops, KernelChoice, LoraSettings, ModelConfig, OutOfMemory, Runtime,
};
use arc_rollout::CancellationToken;
use arc_settings::Config;
use arc_trainer::ranks::{Collective, Followers, WorkerGroup};
use arc_trainer::{Passes, Trainer};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

use crate::setup::hardware::{Hardware, Throughput};

/// The processes that hold the model, as one of them sees them.
#[derive(Clone, Copy)]
pub struct Workers<'a> {
    pub model: &'a BaseModel,
    pub progress: &'a Progress,
    pub cancellation: &'a CancellationToken,
    pub peak_memory: fn() -> Option<u64>,
    pub(crate) hardware: Hardware<'a>,
    pub(crate) followers: &'a Followers,
    pub(crate) free_at_start: &'a OnceLock<Option<u64>>,
}

impl<'a> Workers<'a> {
    /// Loads the model on every rank. Unless it `also_samples`, they may share its weights.
    pub fn load_decoder(&self, also_samples: bool) -> Result<Decoder> {
        self.model.weights_folder()?;
        let (name, millions) =
            (&self.model.settings.name, self.model.shape.parameters() as f64 / 1e6);
        let others = match self.followers.ranks() {
            1 => String::new(),
            ranks => format!(", as the first of {ranks} ranks"),
        };
        self.progress
            .note(format!("{name}: {millions:.0}M parameters, {}{others}", self.runtime()));
        let (backend, reason) = (self.model.backend(), &self.model.backend_reason);
        self.progress.note(format!("the back end is {backend}, as {reason}"));
        let ranks = self.followers.ranks();
        let shards = if also_samples { 1 } else { self.hardware.shards(ranks) };
        self.followers.load(shards > 1, || self.load_own_decoder(shards))
    }

    /// Refuses a base whose stop token pre-training never saw, as those of Qwen3-Base.
    pub fn check_can_stop(&self, decoder: &Decoder) -> Result<()> {
        let stop_id = self.model.format.stop_id();
        let twins = decoder.twins_of(stop_id);
        if twins == 0 {
            return Ok(());
        }
        let message = format!(
            "{} cannot learn to end a turn: its output layer does not tell {} from {twins} other tokens, and LoRA leaves that layer alone",
            self.model.settings.name,
            self.model.format.decode(&[stop_id]),
        );
        Err(bad_input(
            message,
            "use the model's chat version, such as Qwen3-14B and not Qwen3-14B-Base",
        ))
    }

    /// Works for rank 0, whatever its job is, until that ends.
    pub fn follow(&self, collective: &dyn Collective) -> Result<()> {
        let load = |sharded| {
            let decoder = self.load_own_decoder(if sharded { collective.size() } else { 1 })?;
            self.catch_signals().map(|()| decoder)
        };
        let signal = || self.cancellation.signal().unwrap_or(0);
        arc_trainer::ranks::follow_leader(collective, self.hardware.config.trainer, load, signal)
    }

    /// The result of [`Workers::load_decoder`], with those of the other ranks.
    pub fn group(&self, decoder: &'a Decoder) -> WorkerGroup<'a> {
        let passes = Passes { decoder, settings: self.hardware.config.trainer };
        WorkerGroup { passes, followers: self.followers }
    }

    /// With fresh optimiser state.
    pub fn trainer<'d>(&self, decoder: &'d Decoder, adapter: Adapter) -> Trainer<'d> {
        Trainer::new(decoder, adapter, self.hardware.config.trainer, self.hardware.config.optimizer)
    }

    /// The trainer as `checkpoint` left it, or a new one for the adapter from `first`.
    pub fn resume_trainer<'d>(
        &self,
        decoder: &'d Decoder,
        checkpoint: Option<std::path::PathBuf>,
        first: impl FnOnce() -> Result<Adapter>,
    ) -> Result<Trainer<'d>> {
        let Some(checkpoint) = checkpoint else { return Ok(self.trainer(decoder, first()?)) };
        let mut trainer =
            self.trainer(decoder, Adapter::load(&checkpoint.join("adapter"), decoder)?);
        trainer.load_optimizer(&checkpoint)?;
        Ok(trainer)
    }

    /// Fails once the job is cancelled. A stage that has no step left ends as usual.
    pub fn check_cancellation(&self, stage: &arc_runfolder::Stage) -> Result<()> {
        if !stage.steps_left().is_empty() {
            self.cancellation.check()?;
        }
        Ok(())
    }

    pub fn config(&self) -> &'a Config {
        self.hardware.config
    }

    pub fn runtime(&self) -> Runtime {
        self.hardware.runtime()
    }

    /// Measures the device's peak, unless the config gives it.
    pub fn throughput(&self, lora: LoraSettings) -> Throughput {
        let peak = self.hardware.peak_flops() * self.followers.ranks() as f64;
        Throughput { flops: Flops::new(&self.model.shape, Some(lora)), peak }
    }

    /// From now on SIGINT, SIGTERM and SIGHUP cancel the job, so that it can save, and do not kill it.
    pub fn catch_signals(&self) -> Result<()> {
        // A second Ctrl-C kills. A second SIGTERM does not, as Slurm and torchrun each send one.
        let was_interrupted = Arc::new(AtomicBool::new(false));
        flag::register_conditional_default(SIGINT, Arc::clone(&was_interrupted))?;
        flag::register(SIGINT, was_interrupted)?;
        flag::register(SIGTERM, self.followers.sigterm_flag())?;
        for signal in [SIGINT, SIGTERM].into_iter().chain((!is_under_nohup()).then_some(SIGHUP)) {
            flag::register_usize(signal, self.cancellation.cell(), signal as usize)?;
        }
        Ok(())
    }

    /// What other programs had left of the GPU when the model was loaded.
    pub(crate) fn free_gpu_bytes(&self) -> Option<u64> {
        *self.free_at_start.get_or_init(self.hardware.machine.free_gpu_bytes)
    }

    fn load_own_decoder(&self, shards: usize) -> Result<Decoder> {
        self.read_decoder(shards).map_err(|error| {
            let Some(cause) = OutOfMemory::of_error(&error) else { return error };
            cause.context("cannot load the model")
        })
    }

    fn read_decoder(&self, shards: usize) -> Result<Decoder> {
        let (folder, shape) =
            (self.model.weights_folder()?, self.model.shape.clone().sharded(shards));
        let runtime = self.start_runtime(&shape)?;
        if shape.is_native() {
            return Decoder::load_with_config(&folder, shape, runtime);
        }
        let (decoder, loaded) =
            Decoder::load_with_transformers(&folder, shape, runtime, self.model.transformers)?;
        loaded.warnings.into_iter().for_each(self.progress.warner());
        if shards > 1 {
            let whole = self.model.shape.parameters() * runtime.bytes_per_number() as u64;
            let share = 100.0 * loaded.held_bytes as f64 / whole as f64;
            self.progress.note(format!("FSDP2: this rank holds {share:.0}% of the weights"));
        }
        Ok(decoder)
    }

    /// Loads the kernels, tries them on the device, and sets the memory that training may fill.
    fn start_runtime(&self, shape: &ModelConfig) -> Result<Runtime> {
        let hardware = Hardware { shape, ..self.hardware };
        let (mut runtime, free_bytes) = (self.runtime(), self.free_gpu_bytes());
        if runtime.uses_triton()
            && let Err(cause) = (hardware.machine.load_triton)(!runtime.is_gpu())
        {
            let message = format!("cannot load the Triton kernels: {cause:#}");
            if self.model.settings.kernels == KernelChoice::Triton {
                return Err(bad_input(message, "install `triton`, or leave out `model.kernels`"));
            }
            self.progress.warn(format!("{message}; libtorch's plain operators are slower"));
            runtime = runtime.without_kernels();
        }
        if let Some(capture) = hardware.machine.capture {
            runtime = runtime.with_graphs(capture);
        }
        let runtime = runtime.verified(hardware.shape, self.progress.warner());
        Ok(runtime.with_memory_budget(hardware.memory_budget(runtime, free_bytes)))
    }
}

fn is_under_nohup() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
