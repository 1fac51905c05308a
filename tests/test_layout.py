"""The rules for the layout of the Rust source that the compiler does not check."""

import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = set(ROOT.glob("*/src/**/*.rs"))
# The innermost braces of an import, such as `a::{b, c}`.
BRACES = re.compile(r"([\w:]+::)\{([^{}]*)\}")


def code_of(file):
    """The file's code without comments and unit tests, and with `a::{b, c}` as `a::b, a::c`."""
    code = file.read_text().split("#[cfg(test)]")[0]
    code = re.sub(r"(?m)^\s*//.*", "", code)

    def expand(match):
        prefix, names = match.groups()
        return ", ".join(prefix + name.strip() for name in names.split(",") if name.strip())

    while BRACES.search(code):
        code = BRACES.sub(expand, code)
    return code


def file_of(folder, path):
    """The deepest source file along a path such as `a::b::Name`, which starts in `folder`."""
    module = folder.joinpath(*path.split("::"))
    for place in [module, *module.parents]:
        for file in (Path(f"{place}.rs"), place / "mod.rs"):
            if file in SOURCES:
                return file
    return None


def imports(file):
    """The files whose items `file` names. An item that lib.rs exports counts for its own file."""
    source = ROOT / file.relative_to(ROOT).parts[0] / "src"
    starts = {"crate": source, "super": file.parent}
    if file.stem in ("mod", "lib"):
        starts |= {"self": file.parent, "super": file.parent.parent}
    exported = re.findall(r"\b(?:crate::)?([a-z_:]+)::(\w+)[,;]", code_of(source / "lib.rs"))
    exports = {name: module for module, name in exported}

    found = set()
    for start, path in re.findall(rf"\b({'|'.join(starts)})::([\w:]*)", code_of(file)):
        first = path.split("::")[0]
        found.add(file_of(starts[start], path) or file_of(source, exports.get(first, "")))
    return found - {file, None}


def test_the_modules_have_no_import_cycle():
    graph = {file: imports(file) for file in SOURCES}

    # A known import shows that the search finds imports at all.
    assert ROOT / "rollout/src/budget.rs" in graph[ROOT / "rollout/src/episode_loop.rs"]
    graphlib.TopologicalSorter(graph).prepare()
