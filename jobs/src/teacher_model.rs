//! The teacher of on-policy distillation, as `[rl.distill]` names it. Everything here is checked
//! without reading any weights.

use anyhow::{Context, Result};
use arc_data::files::bad_input;
use arc_masking::ChatFormat;
use arc_runfolder::{BaseModel, RunFolder};
use arc_settings::{Backend, Config, ModelSettings};

use crate::host::Host;

const SAME_FAMILY: &str = "choose a teacher from the student's own model family";

pub(crate) enum TeacherModel {
    /// The student's own frozen weights, with the adapter of this checkpoint. `base` has no adapter.
    Checkpoint(String),
    /// Another model, of which each training rank holds a copy.
    Separate(Box<BaseModel>),
    Server,
}

/// What a teacher must fit, and where it is looked for.
pub(crate) struct Student<'a> {
    pub(crate) config: &'a Config,
    pub(crate) model: &'a BaseModel,
    /// The length of an episode's longest context.
    pub(crate) context_tokens: usize,
    pub(crate) run: RunFolder<'a>,
}

impl TeacherModel {
    /// `None` if the config has no such teacher.
    pub(crate) fn open(student: &Student, host: &Host) -> Result<Option<Self>> {
        let settings = &student.config.rl.distill;
        if settings.url.is_some() {
            return Ok(Some(Self::Server));
        }
        let Some(name) = &settings.model else { return Ok(None) };

        let base = &student.model.settings;
        let has_own_keys = settings.revision.is_some()
            || settings.backend != Backend::Auto
            || settings.quantization != Default::default();
        if student.run.names_checkpoint(name) {
            if has_own_keys {
                let message = format!("the teacher {name} runs on the student's own weights");
                let hint = "leave out `revision`, `backend` and `quantization` from `[rl.distill]`";
                return Err(bad_input(message, hint));
            }
            return Ok(Some(Self::Checkpoint(name.clone())));
        }
        let is_students_base = *name == base.name
            && settings.quantization == base.quantization
            && settings.revision.is_none()
            && settings.backend == Backend::Auto;
        if is_students_base {
            return Ok(Some(Self::Checkpoint("base".to_owned())));
        }

        let model = open_separate(student, host, name).context("`rl.distill.model`")?;
        Ok(Some(Self::Separate(Box::new(model))))
    }

    pub(crate) fn separate(&self) -> Option<&BaseModel> {
        match self {
            Self::Separate(model) => Some(model),
            Self::Checkpoint(_) | Self::Server => None,
        }
    }
}

fn open_separate(student: &Student, host: &Host, name: &str) -> Result<BaseModel> {
    let Student { config: students_config, model: student, context_tokens, .. } = *student;
    let revision = students_config.rl.distill.revision.as_deref();
    let fetch = || (host.fetch_model)(name, revision);

    // With the student's very template, the teacher has its format too, even one that was forced.
    let with_weights = false;
    let folder = fetch()(with_weights)?.path;
    let shares_template = ChatFormat::share_template(&student.folder.path, &folder)?;
    let family = shares_template.then(|| student.format.family());

    let mut config = teachers_config(students_config, name);
    let mut teacher = BaseModel::open(&config, family, fetch(), student.transformers)?;
    if teacher.shape.positions() < context_tokens && student.settings.yarn.is_some() {
        config.model.yarn = student.settings.yarn;
        teacher = BaseModel::open(&config, family, fetch(), student.transformers)?;
    }

    check_fits_student(&teacher, student, context_tokens)?;
    Ok(teacher)
}

/// A config whose `[model]` is the teacher.
fn teachers_config(students: &Config, name: &str) -> Config {
    let settings = &students.rl.distill;
    let model = ModelSettings {
        name: name.to_owned(),
        revision: settings.revision.clone(),
        backend: settings.backend,
        quantization: settings.quantization,
        dtype: students.model.dtype,
        kernels: students.model.kernels,
        ..ModelSettings::default()
    };
    Config { model, ..Config::default() }
}

/// Refuses a teacher for which the student's ids would mean something else, or would be too many.
fn check_fits_student(
    teacher: &BaseModel,
    student: &BaseModel,
    context_tokens: usize,
) -> Result<()> {
    let name = &teacher.settings.name;
    if let Some(id) = student.format.first_token_unlike(&teacher.format) {
        let message = format!(
            "{name} has another vocabulary than the student: the id {id} is {:?} there, and {:?} here",
            teacher.format.decode(&[id]),
            student.format.decode(&[id]),
        );
        return Err(bad_input(message, SAME_FAMILY));
    }

    // A student can sample even those rows of its output layer that have no token.
    let rows = teacher.shape.vocabulary();
    let students_rows = student.shape.vocabulary();
    if rows < students_rows {
        let message = format!(
            "{name} has a vocabulary of {rows} embeddings, and the student can write {students_rows}"
        );
        return Err(bad_input(message, SAME_FAMILY));
    }

    let family = teacher.format.family();
    let students_family = student.format.family();
    if family != students_family {
        let message =
            format!("{name} has the chat format {family}, and the student has {students_family}");
        return Err(bad_input(message, SAME_FAMILY));
    }

    let positions = teacher.shape.positions();
    if positions < context_tokens {
        let message = format!(
            "{name} has {positions} positions, and an episode may have {context_tokens} tokens"
        );
        return Err(bad_input(message, "lower `episode.max_tokens`"));
    }
    Ok(())
}
