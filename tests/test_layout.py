"""What the compiler does not check of the layout of the Rust source."""

import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = set(ROOT.glob("*/src/**/*.rs"))


def imports(file):
    """The files of the modules that `file` names outside its tests.

    A path such as `crate::a::b::Name` resolves to the deepest file that exists along it.
    """
    source = ROOT / file.relative_to(ROOT).parts[0] / "src"
    starts = {"crate": source, "super": file.parent}
    if file.stem in ("mod", "lib"):
        starts |= {"self": file.parent, "super": file.parent.parent}
    text = file.read_text().split("#[cfg(test)]")[0]
    for start, path in re.findall(rf"\b({'|'.join(starts)})::([\w:]*)", text):
        module = starts[start].joinpath(*path.split("::"))
        places = [module, *module.parents]
        files = [each for place in places for each in (Path(f"{place}.rs"), place / "mod.rs")]
        yield from [each for each in files if each in SOURCES - {file}][:1]


def test_the_modules_have_no_import_cycle():
    graph = {file: set(imports(file)) for file in SOURCES}

    # A known import shows that the search finds imports at all.
    assert ROOT / "rollout/src/budget.rs" in graph[ROOT / "rollout/src/episode_loop.rs"]
    graphlib.TopologicalSorter(graph).prepare()
