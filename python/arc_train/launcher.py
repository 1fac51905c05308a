"""Starts the `arc-train` command."""

import os
import signal
import sys
import time

from arc_train import libtorch


def main() -> int:
    # A deadline counts from here, also in the ranks that this process starts.
    os.environ.setdefault("ARC_TRAIN_STARTED", str(time.time_ns()))
    # Python would only note Ctrl-C until the Rust code returns.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        libtorch.load_cpu()
        from arc_train import _native
    except ImportError as error:
        print(f"error: cannot load libtorch: {error}", file=sys.stderr)
        print("hint: install arc-train again, with the torch that it asks for", file=sys.stderr)
        return 1
    return _native.main(sys.argv)
