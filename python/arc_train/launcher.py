"""Starts the `arc-train` command."""

import ctypes
import signal
import sys

from arc_train import packages


def _load_libtorch() -> None:
    """The Rust module links to libtorch. Only commands that run a model pay for `import torch`."""
    folder = packages.libtorch()
    if folder is None:
        raise ImportError("torch is not installed")
    try:
        ctypes.CDLL(str(folder / "libtorch_cpu.so"))
    except OSError:
        # torch knows where its own dependencies are, in layouts that the loader does not.
        import torch  # noqa: F401


def main() -> int:
    # Python would only note Ctrl-C until the Rust code returns.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        _load_libtorch()
        from arc_train import _native
    except ImportError as error:
        print(f"error: cannot load libtorch: {error}", file=sys.stderr)
        print("hint: install arc-train again, with the torch that it asks for", file=sys.stderr)
        return 1
    return _native.main(sys.argv)
