"""Turns on the null GPU's real results, or its count of traffic, in each `arc-train` process.

Python imports a module of this name at start-up. Other programs that the command starts are left
alone, so that they do not have to import torch.
"""

import gc
import os
import sys
from pathlib import Path

# This file hides tests/startup/sitecustomize.py, which explains the threshold.
gc.set_threshold(200_000)

if any(Path(word).name in ("arc-train", "arc_train") for word in sys.orig_argv[1:4]):
    if "NULLGPU_DATA" in os.environ:
        from nullgpu import with_data

        with_data.install()
    else:
        from nullgpu import traffic

        traffic.install()
