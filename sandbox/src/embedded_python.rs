//! The Python source that is compiled into this crate.
//!
//! The sandbox's interpreter may be any Python with numpy, without `arc_train` installed. It
//! therefore gets the sandbox's Python half and the `arc_utils` library on its command line.

use serde_json::{Map, Value};

macro_rules! source {
    ($file:literal) => {
        include_str!(concat!("../../python/arc_train/", $file))
    };
}

/// The script for `python -c`. It makes the modules importable, and then runs the warm parent.
pub(crate) const BOOTSTRAP: &str = source!("sandbox_worker/bootstrap.py");

/// Pairs of name and source. Each module comes after the modules that it imports.
///
/// The package `arc_embedded` stands in for `arc_train`, so that an installed `arc_train` is neither
/// needed nor shadowed.
const MODULES: [(&str, &str); 16] = [
    ("arc_embedded", ""),
    ("arc_embedded.fork_server", source!("fork_server.py")),
    ("arc_embedded.sandbox_worker", ""),
    ("arc_embedded.sandbox_worker.confinement", source!("sandbox_worker/confinement.py")),
    ("arc_embedded.sandbox_worker.notebook", source!("sandbox_worker/notebook.py")),
    ("arc_embedded.sandbox_worker.session", source!("sandbox_worker/session.py")),
    ("arc_embedded.sandbox_worker.parent", source!("sandbox_worker/parent.py")),
    ("arc_utils.transforms", source!("arc_utils/transforms.py")),
    ("arc_utils.colours", source!("arc_utils/colours.py")),
    ("arc_utils.objects", source!("arc_utils/objects.py")),
    ("arc_utils.symmetry", source!("arc_utils/symmetry.py")),
    ("arc_utils.patterns", source!("arc_utils/patterns.py")),
    ("arc_utils.rays", source!("arc_utils/rays.py")),
    ("arc_utils.recovery", source!("arc_utils/recovery.py")),
    ("arc_utils.lookup", source!("arc_utils/lookup.py")),
    ("arc_utils", source!("arc_utils/__init__.py")),
];

/// The first argument of [`BOOTSTRAP`]: a JSON object from module names to sources, in which
/// `extra_modules` come last. Linux limits one argument to 128 KiB.
pub(crate) fn modules_as_json(extra_modules: &[(&str, &str)]) -> String {
    let mut sources = Map::new();
    for &(name, source) in MODULES.iter().chain(extra_modules) {
        sources.insert(name.to_owned(), source.into());
    }
    Value::Object(sources).to_string()
}
