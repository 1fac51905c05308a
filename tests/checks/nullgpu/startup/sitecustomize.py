"""Python imports this at its start. It gives each process of the `arc-train` command real numbers,
and spares the other programs that the command starts the import of torch."""

import sys
from pathlib import Path

if any(Path(word).name in ("arc-train", "arc_train") for word in sys.orig_argv[1:4]):
    from nullgpu import with_data

    with_data.install()
