//! `arc_utils`, which every session can import, whichever interpreter it runs in.

use serde_json::{Map, Value};

macro_rules! module {
    ($name:literal, $file:literal) => {
        ($name, include_str!(concat!("../../python/arc_train/arc_utils/", $file, ".py")))
    };
}

/// Each after those that it imports.
const MODULES: [(&str, &str); 9] = [
    module!("arc_utils.transforms", "transforms"),
    module!("arc_utils.colours", "colours"),
    module!("arc_utils.objects", "objects"),
    module!("arc_utils.symmetry", "symmetry"),
    module!("arc_utils.patterns", "patterns"),
    module!("arc_utils.rays", "rays"),
    module!("arc_utils.recovery", "recovery"),
    module!("arc_utils.lookup", "lookup"),
    module!("arc_utils", "__init__"),
];

pub(crate) fn as_json(others: &[(&str, &str)]) -> String {
    let sources = MODULES.iter().chain(others).map(|&(name, source)| (name.into(), source.into()));
    Value::from(Map::from_iter(sources)).to_string()
}
