//! Whether this machine can run a config, and how to mend what it lacks. No weights are downloaded.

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

use crate::python::host;

const PLAIN_KERNELS: &str = "`model.kernels = \"plain\"` needs none, and is slower";

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub detail: String,
    /// How to mend it.
    pub hint: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Ok,
    /// Commands run, but not as well as they could.
    Warning,
    Failed,
}

/// What a check has seen, and a hint if that is worth a warning.
type Seen = (String, Option<String>);

/// Hands `take` each finding as it is made.
pub(crate) fn examine(config: &Config, mut take: impl FnMut(Finding) -> Result<()>) -> Result<()> {
    let mut check =
        |check, run: &mut dyn FnMut() -> Result<Seen>| take(finding(check, catch_failure(run)));
    let (mut shape, mut missing_bytes) = (None, 0);
    check("gpu", &mut || gpu(config))?;
    check("hub", &mut || hub(config, &mut shape, &mut missing_bytes))?;
    check("kernels", &mut || kernels(config, shape.take()))?;
    check("sandbox", &mut || sandbox(config))?;
    check("servers", &mut || servers(config))?;
    check("disk", &mut || ask_python("disk", (&config.run.dir, missing_bytes)))
}

fn finding(check: &'static str, seen: Result<Seen>) -> Finding {
    let (status, (detail, hint)) = match seen {
        Ok(seen @ (_, None)) => (Status::Ok, seen),
        Ok(seen) => (Status::Warning, seen),
        Err(error) => {
            let cause = format!("{error:#}");
            let hint = hint_of(&error).map(str::to_owned);
            let last_resort = || "install arc-train again, in a new environment".to_owned();
            (Status::Failed, (cause, Some(hint.unwrap_or_else(last_resort))))
        }
    };
    Finding { check, status, detail, hint }
}

fn gpu(config: &Config) -> Result<Seen> {
    let device = host::device(0)?;
    let seen = ask_python("gpu", ())?;
    if device.gpus > 0 {
        config.devices.lists().into_iter().try_for_each(|(key, gpus)| device.check(key, gpus))?;
    }
    Ok(seen)
}

fn hub(config: &Config, shape: &mut Option<ModelConfig>, missing_bytes: &mut u64) -> Result<Seen> {
    let name = &config.model.name;
    let folder = host::model_folder(name, config.model.revision.as_deref(), false)?;
    *shape = ModelConfig::load(&folder.path).ok();
    ChatFormat::open(&folder.path, config.model.chat_format)?;
    if folder.revision.is_none() {
        return Ok((format!("it is not needed, as {name} is a folder"), None));
    }
    *missing_bytes =
        host::on_hub(|hub| hub.call_method1("missing_bytes", (name, &folder.path))?.extract())?;
    let state = match *missing_bytes {
        0 => "is in the cache".to_owned(),
        bytes => format!("can be downloaded ({:.1} GiB)", bytes as f64 / f64::from(1 << 30)),
    };
    Ok((format!("{name} {state}"), None))
}

fn kernels(config: &Config, shape: Option<ModelConfig>) -> Result<Seen> {
    let model = &config.model;
    let gpu = host::claim_spare_device(config)?.gpu;
    let runtime = Runtime::new(model.dtype, gpu).with_kernels(model.kernels);
    if runtime.uses_triton() {
        host::load_triton(!runtime.is_gpu()).map_err(|cause| {
            bad_input(
                format!("cannot load the Triton kernels: {cause:#}"),
                format!("install torch's `triton`; {PLAIN_KERNELS}"),
            )
        })?;
    }
    let (whose, faults) =
        (if shape.is_some() { "the model" } else { "Qwen3-14B" }, RefCell::new(Vec::new()));
    let shape = shape.unwrap_or_else(ModelConfig::qwen3_14b).varied(model.quantization, None);
    runtime.verified(&shape, &|fault| faults.borrow_mut().push(fault));
    Ok(match &faults.into_inner()[..] {
        [] => {
            (format!("{runtime}, they agree with libtorch's operators at {whose}'s widths"), None)
        }
        faults => {
            let remedies = BTreeSet::from_iter(faults.iter().map(|fault| remedy(fault)));
            (faults.join("; "), Some(Vec::from_iter(remedies).join("; ")))
        }
    })
}

/// What to do about a fused operation that failed its trial in that way.
fn remedy(fault: &str) -> String {
    let mentions = |signs: &[&str]| signs.iter().any(|sign| fault.contains(sign));
    if mentions(&["sm_89"]) {
        "on this GPU, FP8 saves memory but is slower than bf16: leave out `model.quantization`"
            .into()
    } else if mentions(&["cuDNN"]) {
        "install torch's `nvidia-cudnn` package again; until then FlashAttention is used".into()
    } else if mentions(&["compiler", "Python.h", "CalledProcessError"]) {
        format!("Triton needs a C compiler and Python's headers; {PLAIN_KERNELS}")
    } else {
        "the slower twin gives right results; please report this with the GPU's name".into()
    }
}

fn sandbox(config: &Config) -> Result<Seen> {
    let sandbox = host::sandbox(Some(config), &[])?;
    let mut session = sandbox.session(Start::default());
    if let Err(cause) = session.run("import numpy, scipy.ndimage")?.result {
        let message =
            format!("the model's code cannot run: {}", cause.lines().last().unwrap_or_default());
        return Err(bad_input(
            message,
            "install numpy and scipy for `sandbox.python`, or raise its limits",
        ));
    }
    let by = |name: &str| (format!("{name} confines it, and it has numpy and scipy"), None);
    Ok(match sandbox.isolation() {
        Isolation::Landlock => by("Landlock"),
        Isolation::Bubblewrap => by("bubblewrap"),
        _ => (
            "isolation is off: the model's code can do all that you can".to_owned(),
            Some(
                "leave out `sandbox.isolation`, unless the whole machine is disposable".to_owned(),
            ),
        ),
    })
}

fn servers(config: &Config) -> Result<Seen> {
    let settings = &config.servers;
    if settings.api == ServerApi::None {
        return Ok(("none is needed, as the built-in sampler is used".to_owned(), None));
    }
    if !settings.urls.is_empty() {
        let mut at_once = settings.clone();
        at_once.patience_seconds = 0.0;
        let key = settings.known_key(&config.run.dir.join("servers")).unwrap_or_default();
        Pool::new(&settings.urls, &at_once, &key, 0, &CancellationToken::default(), &|_| {})?
            .bases(|| Ok(()))?;
        return Ok((format!("a model is served at {}", settings.urls.join(", ")), None));
    }
    let words = settings.words();
    let program = settings.program().ok_or_else(|| {
        let hint =
            "install it in an environment of its own, and name that program in `servers.command`";
        bad_input(format!("the servers' program `{}` is not installed", words[0]), hint)
    })?;
    ask_python("command", (program, &words[1..]))
}

fn ask_python(check: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<Seen> {
    let ask = |py: Python| py.import("arc_train.doctor")?.call_method1(check, arguments)?.extract();
    let finding: (bool, String, Option<String>) = Python::attach(ask)?;
    match finding {
        (true, detail, hint) => Ok((detail, hint)),
        (false, detail, hint) => Err(bad_input(detail, hint.unwrap_or_default())),
    }
}
