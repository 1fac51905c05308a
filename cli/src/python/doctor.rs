//! The checks of `arc-train doctor`: whether this machine can run a config, and how to fix what it
//! lacks. No weights are downloaded.

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::Result;
use arc_data::files::{bad_input, hint_of};
use arc_masking::ChatFormat;
use arc_model::{ModelConfig, Runtime, catch_failure};
use arc_rollout::CancellationToken;
use arc_rollout::servers::{Pool, ServerApi};
use arc_sandbox::{Isolation, Start};
use arc_settings::Config;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use serde::Serialize;

use super::devices;
use super::host;
use super::hub;
use super::plugins;

const PLAIN_KERNELS_HINT: &str = "`model.kernels = \"plain\"` needs none, and is slower";

/// The result of one check. The field names are the keys of `doctor --json`.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct CheckResult {
    pub check: &'static str,
    pub status: CheckStatus,
    pub detail: String,
    /// How to fix a warning or a failure.
    pub hint: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum CheckStatus {
    Ok,
    /// Commands run, but not as well as they could.
    Warning,
    Failed,
}

/// What a check returns unless it fails. A hint makes it a warning.
struct Passed {
    detail: String,
    hint: Option<String>,
}

impl Passed {
    fn ok(detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), hint: None }
    }

    fn with_warning(detail: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { detail: detail.into(), hint: Some(hint.into()) }
    }
}

/// What the hub check learns about the model, for the later checks.
#[derive(Default)]
struct ModelFacts {
    architecture: Option<ModelConfig>,
    /// The size of the weights that are still to be downloaded.
    missing_bytes: u64,
}

/// Runs all checks, and hands each result to `report` as soon as it is known.
pub(crate) fn run_checks(
    config: &Config,
    mut report: impl FnMut(CheckResult) -> Result<()>,
) -> Result<()> {
    let mut model = ModelFacts::default();
    report(run_check("gpu", || check_gpu(config)))?;
    report(run_check("hub", || check_hub(config, &mut model)))?;
    report(run_check("kernels", || check_kernels(config, model.architecture.take())))?;
    report(run_check("sandbox", || check_sandbox(config)))?;
    report(run_check("servers", || check_servers(config)))?;
    report(run_check("disk", || check_in_python("disk", (&config.run.dir, model.missing_bytes))))
}

/// An error or a panic in `run` makes the check fail, and does not stop the later checks.
fn run_check(check: &'static str, run: impl FnOnce() -> Result<Passed>) -> CheckResult {
    match catch_failure(run) {
        Ok(Passed { detail, hint }) => {
            let status = if hint.is_some() { CheckStatus::Warning } else { CheckStatus::Ok };
            CheckResult { check, status, detail, hint }
        }
        Err(error) => {
            let detail = format!("{error:#}");
            let hint = hint_of(&error).unwrap_or("install arc-train again, in a new environment");
            CheckResult { check, status: CheckStatus::Failed, detail, hint: Some(hint.to_owned()) }
        }
    }
}

fn check_gpu(config: &Config) -> Result<Passed> {
    let device = devices::gpu_or_cpu(0)?;
    let passed = check_in_python("gpu", ())?;
    if device.gpus > 0 {
        for (key, gpus) in config.devices.lists() {
            device.check(key, gpus)?;
        }
    }
    Ok(passed)
}

fn check_hub(config: &Config, model: &mut ModelFacts) -> Result<Passed> {
    let name = &config.model.name;
    let folder = hub::model_folder(name, config.model.revision.as_deref(), false)?;
    model.architecture = ModelConfig::load(&folder.path).ok();
    ChatFormat::open(&folder.path, config.model.chat_format)?;
    if folder.revision.is_none() {
        return Ok(Passed::ok(format!("it is not needed, as {name} is a folder")));
    }

    model.missing_bytes = hub::missing_bytes(name, &folder.path)?;
    if model.missing_bytes == 0 {
        return Ok(Passed::ok(format!("{name} is in the cache")));
    }
    let missing_gib = model.missing_bytes as f64 / f64::from(1 << 30);
    Ok(Passed::ok(format!("{name} can be downloaded ({missing_gib:.1} GiB)")))
}

/// Compares each fused operation with its plain version, at the sizes of the model's
/// `architecture`, or at Qwen3-14B's if the model's are unknown.
fn check_kernels(config: &Config, architecture: Option<ModelConfig>) -> Result<Passed> {
    let settings = &config.model;
    let device = devices::claim_spare(config)?;
    let runtime = Runtime::new(settings.dtype, device.gpu)
        .with_kernels(settings.kernels)
        .with_cache_dtype(config.sampler.cache_dtype);
    if runtime.uses_triton() {
        plugins::load_triton(!runtime.is_gpu()).map_err(|cause| {
            let message = format!("cannot load the Triton kernels: {cause:#}");
            bad_input(message, format!("install torch's `triton`; {PLAIN_KERNELS_HINT}"))
        })?;
    }

    let tested_model = if architecture.is_some() { "the model" } else { "Qwen3-14B" };
    let architecture = architecture.unwrap_or_else(ModelConfig::qwen3_14b);
    let architecture = architecture.varied(settings.quantization, None);
    let faults = RefCell::new(Vec::new());
    runtime.verified(&architecture, &|fault| faults.borrow_mut().push(fault));
    let faults = faults.into_inner();

    if faults.is_empty() {
        return Ok(Passed::ok(format!(
            "{runtime}, they agree with libtorch's operators at {tested_model}'s widths"
        )));
    }
    let distinct_remedies: BTreeSet<String> = faults.iter().map(|fault| remedy(fault)).collect();
    let hint = Vec::from_iter(distinct_remedies).join("; ");
    Ok(Passed::with_warning(faults.join("; "), hint))
}

/// The advice for a fused operation that failed its trial with the message `fault`.
fn remedy(fault: &str) -> String {
    let compiler_signs = ["compiler", "Python.h", "CalledProcessError"];
    if fault.contains("sm_89") {
        "on this GPU, FP8 saves memory but is slower than bf16: leave out `model.quantization`"
            .into()
    } else if fault.contains("cuDNN") {
        "install torch's `nvidia-cudnn` package again; until then FlashAttention is used".into()
    } else if compiler_signs.iter().any(|sign| fault.contains(sign)) {
        format!("Triton needs a C compiler and Python's headers; {PLAIN_KERNELS_HINT}")
    } else {
        "the slower twin gives right results; please report this with the GPU's name".into()
    }
}

fn check_sandbox(config: &Config) -> Result<Passed> {
    let sandbox = host::sandbox(Some(config), &[])?;
    let mut session = sandbox.session(Start::default());
    if let Err(traceback) = session.run("import numpy, scipy.ndimage")?.result {
        let cause = traceback.lines().last().unwrap_or_default();
        let hint = "install numpy and scipy for `sandbox.python`, or raise its limits";
        return Err(bad_input(format!("the model's code cannot run: {cause}"), hint));
    }

    let mechanism = match sandbox.isolation() {
        Isolation::Landlock => "Landlock",
        Isolation::Bubblewrap => "bubblewrap",
        _ => {
            let detail = "isolation is off: the model's code can do all that you can";
            let hint = "leave out `sandbox.isolation`, unless the whole machine is disposable";
            return Ok(Passed::with_warning(detail, hint));
        }
    };
    Ok(Passed::ok(format!("{mechanism} confines it, and it has numpy and scipy")))
}

fn check_servers(config: &Config) -> Result<Passed> {
    let settings = &config.servers;
    if settings.api == ServerApi::None {
        return Ok(Passed::ok("none is needed, as the built-in sampler is used"));
    }
    if !settings.urls.is_empty() {
        return check_running_servers(config);
    }

    let command = settings.words();
    let Some(program) = settings.program() else {
        let message = format!("the servers' program `{}` is not installed", command[0]);
        let hint =
            "install it in an environment of its own, and name that program in `servers.command`";
        return Err(bad_input(message, hint));
    };
    check_in_python("command", (program, &command[1..]))
}

/// Asks each of `servers.urls` for its model, without waiting for a server to come up.
fn check_running_servers(config: &Config) -> Result<Passed> {
    let mut settings = config.servers.clone();
    settings.patience_seconds = 0.0;
    let key = config.servers.known_key(&config.run.dir.join("servers")).unwrap_or_default();

    let cancellation = CancellationToken::default();
    let pool = Pool::new(&settings.urls, &settings, &key, 0, &cancellation, &|_| {})?;
    pool.bases(|| Ok(()))?;
    Ok(Passed::ok(format!("a model is served at {}", settings.urls.join(", "))))
}

/// Runs the check that is the function `check` of `arc_train.doctor`.
fn check_in_python(check: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<Passed> {
    let run = |py: Python| py.import("arc_train.doctor")?.call_method1(check, arguments)?.extract();
    let (works, detail, hint): (bool, String, Option<String>) = Python::attach(run)?;
    if works {
        Ok(Passed { detail, hint })
    } else {
        Err(bad_input(detail, hint.unwrap_or_default()))
    }
}
