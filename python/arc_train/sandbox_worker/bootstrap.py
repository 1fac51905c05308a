"""The script that the sandbox runs with `python -c`. It installs the modules that Rust has
embedded, and then starts the warm parent.

The first argument is a JSON object from module names to sources. The rest are for `parent.main`.
"""

import json
import sys
import types


def install_modules(sources: dict[str, str]) -> None:
    """Makes modules importable that have no file. Each module may import the ones before it."""
    for name, source in sources.items():
        module = types.ModuleType(name)
        module.__package__ = name.rpartition(".")[0] or name
        module.__path__ = []
        sys.modules[name] = module
        exec(compile(source, f"<{name}>", "exec"), vars(module))


if __name__ == "__main__":
    install_modules(json.loads(sys.argv[1]))
    sys.modules["arc_embedded.sandbox_worker.parent"].main(*sys.argv[2:])
