//! Distillation: a teacher plays the training tasks, and its correct episodes become SFT's traces.
//!
//! This is rejection sampling. The teacher is a model behind an API or the built-in search
//! (`from_teacher.rs`), or else a local model or one of the run's own checkpoints
//! (`from_checkpoint.rs`).

mod collector;
mod distiller;
mod from_checkpoint;
mod from_teacher;

use anyhow::Result;
use arc_runfolder::TEACHER;

pub use self::collector::Yield;
use self::distiller::Distiller;
pub use self::from_teacher::DistillPilot;
use crate::job::Job;

/// Collects the verified traces of the teacher. With a `checkpoint`, that checkpoint plays in the
/// teacher's place, and samples as `[eval]` says. A second call makes only the missing attempts.
pub fn distill(job: &Job, checkpoint: Option<&str>) -> Result<Yield> {
    let run = job.run_folder();
    let player = checkpoint.map(|name| run.resolve(name)).transpose()?;
    run.logged("distill", || {
        let distiller = Distiller::new(job)?;
        match player.as_deref() {
            _ if job.config.model_is_teacher => distiller.distill_checkpoint("base"),
            None | Some(TEACHER) => distiller.distill_teacher(),
            Some(name) => distiller.distill_checkpoint(name),
        }
    })
}

/// Makes the first attempt at `count` random tasks, to estimate the yield and cost of all tasks. The
/// attempts count towards a later [`distill`].
pub fn distill_pilot(job: &Job, count: usize) -> Result<DistillPilot> {
    job.run_folder().logged("distill", || Distiller::new(job)?.pilot(count))
}
