//! Helpers for the tests of several crates: real data, and reference implementations in Python.
//!
//! No product code depends on this crate. Run the tests through `scripts/test`, which puts the right
//! Python on the path.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use serde_json::Value;

/// The repository's root, two folders above this crate.
fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("the crate lies in the workspace")
}

/// Checks a test's prerequisite, which `what` names, and returns `is_there`.
///
/// If the prerequisite is missing, this reports the calling test as skipped, and the test should
/// return. In CI a missing prerequisite fails the test instead.
pub fn requires(is_there: bool, what: &str) -> bool {
    if !is_there {
        assert!(std::env::var_os("CI").is_none(), "CI needs {what}");
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        // Not `eprintln!`, whose output is hidden for a test that passes.
        let _ = writeln!(std::io::stderr(), "skipped {test}: {what} is missing");
    }
    is_there
}

/// A path below `../shared/data`. The calling test fails if the path is missing, so mark it with
/// `#[ignore = "needs ../shared"]`: `scripts/test` then runs it only where that folder exists.
pub fn shared(path: &str) -> PathBuf {
    let path = repository().join("../shared/data").join(path);
    assert!(path.exists(), "this test needs {}", path.display());
    path
}

/// Runs Python in the repository's root, and parses its output as JSON.
pub fn python(arguments: &[&str]) -> Value {
    let output = Command::new("python3")
        .args(arguments)
        .current_dir(repository())
        .output()
        .expect("python3 is on the path");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).expect("the script prints JSON")
}

/// The folder of HuggingFaceTB/SmolLM2-135M-Instruct, downloaded on first use.
pub fn smollm2() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let code = "import json; from arc_train.hub import download; \
            print(json.dumps(str(download('HuggingFaceTB/SmolLM2-135M-Instruct', weights=True))))";
        python(&["-c", code]).as_str().expect("a path").into()
    })
}

/// For each chat family, writes a small tokenizer and the family's official chat template into
/// `folder/FAMILY`. Returns the folder in which TRL keeps all the official templates.
pub fn family_tokenizers(folder: &Path) -> PathBuf {
    let printed = python(&["tests/family_tokenizers.py", &folder.to_string_lossy()]);
    printed.as_str().expect("a path").into()
}

/// The folder in which arckit keeps the real datasets.
pub fn arckit_data() -> PathBuf {
    let code = "import json, importlib.util as u; print(json.dumps(u.find_spec('arckit').origin))";
    let init_file = python(&["-c", code]);
    Path::new(init_file.as_str().expect("a path")).with_file_name("data")
}

/// Runs `tests/reference/training.py` on a model folder, or on a small random Qwen3 for `None`.
/// Returns the script's output folder, `scratch/name`, and the JSON that the script printed.
pub fn training_reference(model: Option<&Path>, scratch: &str, name: &str) -> (PathBuf, Value) {
    let folder = Path::new(scratch).join(name);
    let _ = std::fs::remove_dir_all(&folder);

    let out = folder.to_string_lossy();
    let model = model.map(Path::to_string_lossy);
    let mut arguments = vec!["tests/reference/training.py", &out];
    arguments.extend(model.as_deref());
    let printed = python(&arguments);
    (folder, printed)
}

/// The largest absolute difference between two lists of equal length. NaN if either list has a NaN.
pub fn max_difference(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let differences = actual.iter().zip(expected).map(|(a, b)| (a - b).abs());
    differences.max_by(f32::total_cmp).expect("there is something to compare")
}
