"""The entry point of the `arc-train` command. It loads libtorch, and then runs the Rust code."""

import os
import signal
import sys
import time

from arc_train import libtorch


def main() -> int:
    # A time limit counts from this moment, also in the ranks, which inherit the variable.
    os.environ.setdefault("ARC_TRAIN_STARTED", str(time.time_ns()))

    # Python's own handler would postpone Ctrl-C until the Rust code returns.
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
