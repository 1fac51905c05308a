//! What samples the student: the built-in engine, or vLLM or SGLang servers. Jobs see only [`Inference`].

mod built_in;
mod checkpoint;
mod remote;
mod sampler;
mod server_checks;
mod servers;
mod slots;
mod starting;

pub(crate) use self::built_in::BuiltIn;
pub(crate) use self::checkpoint::{
    begin_student, publish, read_adapter_file, serving_folder, start_student,
};
pub(crate) use self::sampler::{Inference, Unprobed};
pub(crate) use self::servers::Servers;
pub use self::servers::serve;
pub(crate) use self::starting::{Starting, check_cache_dtype, check_sampling, start_inference};
