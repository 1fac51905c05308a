"""The Python half of the sandbox: a warm parent that forks one confined child per session.

The `arc-sandbox` crate embeds this file and runs it with `python -c`, so it imports nothing from
`arc_train`. Rust decides what is allowed and hands over finished Landlock and seccomp rules; a
child applies them before it reads anything. From then on the child is not trusted: the code it
runs can replace any part of this file, and Rust treats its replies accordingly.

The parent never sees a puzzle or any code, so a child inherits nothing of other sessions.
"""

import ast
import contextlib
import ctypes
import io
import json
import linecache
import os
import random
import resource
import shutil
import signal
import socket
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

PR_SET_PDEATHSIG = 1
PR_SET_SECCOMP = 22
PR_SET_NO_NEW_PRIVS = 38
SECCOMP_MODE_FILTER = 2
LANDLOCK_RESTRICT_SELF = 446  # the same number on every architecture
CAPABILITY_VERSION_3 = 0x20080522
CLONE_NEWNS = 0x20000
MS_NOSUID_NODEV = 6
CHANNEL_FD = 3
MAX_OPEN_FILES = 64
MAX_FRAMES = 6

libc = ctypes.CDLL(None, use_errno=True)


class TimeLimit(BaseException):
    """Not an `Exception`, so that `except Exception` in a loop does not swallow it."""


def serve_parent(library: str, scratch_root: str | None = None) -> None:
    """Forks and reaps sessions until the trainer closes its end, however it came to."""
    control = socket.socket(fileno=os.dup(0))
    install(json.loads(library))
    warm_up()
    control.send(b"true")
    children: set[int] = set()
    try:
        while True:
            message, fds, _, _ = socket.recv_fds(control, 1 << 16, 3)
            if not message:
                return
            request = json.loads(message)
            if "reap" in request:
                children.remove(request["reap"])
                reply = reap(request["reap"])
            else:
                parent = os.getpid()
                reply = os.fork() or run_child(request, fds, parent)
                children.add(reply)
                for fd in fds:
                    os.close(fd)
            control.send(json.dumps(reply).encode())
    finally:
        for child in children:
            reap(child)
        if scratch_root:
            shutil.rmtree(scratch_root, ignore_errors=True)


def install(sources: dict[str, str]) -> None:
    """Makes modules importable that are in no file here. Each may use those before it."""
    for name, source in sources.items():
        module = sys.modules[name] = types.ModuleType(name)
        module.__package__ = name.split(".")[0]
        module.__path__ = []
        exec(compile(source, f"<{name}>", "exec"), vars(module))


def warm_up() -> None:
    sys.path[:] = [folder for folder in sys.path if folder]
    np.random.seed(0)
    repr(np.zeros((2, 2)))
    traceback.format_exception(ValueError())


def reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    # Only without isolation can it have started others.
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def run_child(request: dict[str, Any], fds: list[int], parent: int) -> NoReturn:
    try:
        channel, output, *rulesets = fds
        try:
            confine(request, rulesets, parent)
        except (OSError, ValueError) as error:
            os.write(channel, json.dumps({"error": str(error)}).encode() + b"\n")
        else:
            empty, unused = os.pipe()
            os.close(unused)
            for number, fd in enumerate([empty, output, output, channel]):
                os.dup2(fd, number)
            os.closerange(CHANNEL_FD + 1, 1 << 12)
            serve_session()
    finally:
        os._exit(1)


def confine(request: dict[str, Any], rulesets: list[int], parent: int) -> None:
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        raise OSError("the parent has gone")
    os.setpgid(0, 0)
    if request["mounts_scratch"]:
        mount_scratch(request["scratch"], request["file_bytes"])
    os.chdir(request["scratch"])
    os.environ["HOME"] = os.environ["TMPDIR"] = request["scratch"]
    for kind, limit in [
        (resource.RLIMIT_AS, request["memory_bytes"]),
        (resource.RLIMIT_FSIZE, request["file_bytes"]),
        (resource.RLIMIT_NOFILE, MAX_OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ]:
        inherited = resource.getrlimit(kind)[1]
        lowest = limit if inherited == resource.RLIM_INFINITY else min(limit, inherited)
        resource.setrlimit(kind, (lowest, lowest))
    if not request["seccomp"]:
        return
    # Root keeps its user id, but none of its capabilities.
    header, no_capabilities = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3), (ctypes.c_uint32 * 6)()
    check("capset", libc.capset(header, no_capabilities))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    for ruleset in rulesets:
        check("Landlock", libc.syscall(*map(ctypes.c_long, (LANDLOCK_RESTRICT_SELF, ruleset, 0))))
    instructions = (ctypes.c_uint64 * len(request["seccomp"]))(*request["seccomp"])
    program = (ctypes.c_uint64 * 2)(len(instructions), ctypes.addressof(instructions))
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(program))


def mount_scratch(folder: str, size: int) -> None:
    check("unshare", libc.unshare(CLONE_NEWNS))
    options = f"size={size},nr_inodes={size // 4096}".encode()
    flags = ctypes.c_ulong(MS_NOSUID_NODEV)
    check("mount", libc.mount(b"tmpfs", folder.encode(), b"tmpfs", flags, options))


def prctl(option: int, first: int, second: int = 0) -> None:
    check(f"prctl {option}", libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))))


def check(name: str, result: int) -> None:
    if result != 0:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")


def serve_session() -> None:
    """Answers each line of JSON on the channel with one."""
    # Bound now, so that code which patches `json` by accident does not break its own session.
    decode, encode = json.JSONDecoder().decode, json.JSONEncoder(allow_nan=False).encode
    with open(CHANNEL_FD, "rb") as requests, open(CHANNEL_FD, "wb", closefd=False) as replies:

        def exchange(message: dict[str, Any]) -> dict[str, Any]:
            replies.write(encode(message).encode() + b"\n")
            replies.flush()
            return dict(decode(requests.readline().decode()))

        def ask(question: object) -> dict[str, Any]:
            # The time limit must not strike between a question and its answer.
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])
                return exchange({"ask": plain(question)})
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])

        notebook = Notebook(ask)
        reply: dict[str, Any] = {}
        while True:
            reply = notebook.answer(exchange(reply))


class Notebook:
    """Variables that last from one cell to the next."""

    def __init__(self, ask: Callable[[object], object]) -> None:
        self.ask = ask
        # A real `__main__`, as dataclasses and pickle look their classes up there.
        self.previous_main = sys.modules["__main__"]
        self.module = sys.modules["__main__"] = types.ModuleType("__main__")
        self.module.__dict__["input"] = refuse_input
        self.cells = 0

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if "variables" in request:
            self.module.__dict__.update(request["variables"])
            self.module.__dict__["__name__"] = request["module_name"]
            sys.modules[request["module_name"]] = self.module
            random.seed(request["seed"])
            np.random.seed(request["seed"] % 2**32)
            # Where `default_rng()` gets its seed when it is given none.
            vars(np.random.bit_generator)["randbits"] = random.Random(request["seed"]).getrandbits
            return {}
        reopen_streams()
        try:
            with time_limit(request["seconds"]):
                if "code" in request:
                    self.run(request["code"])
                    return {}
                if "source" in request:
                    self.module.__dict__["_ask"] = self.ask
                    exec(compile(request["source"], "<harness>", "exec"), self.module.__dict__)
                    return {}
                return {"value": self.call(request["function"], request["argument"])}
        except BaseException as error:
            return {"error": describe(error)}
        finally:
            with contextlib.suppress(Exception):
                sys.stdout.flush()

    def run(self, code: str) -> None:
        self.cells += 1
        name = f"<cell {self.cells}>"
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        tree = compile(code, name, "exec", ast.PyCF_ONLY_AST)
        assert isinstance(tree, ast.Module)
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        exec(compile(tree, name, "exec"), self.module.__dict__)
        if isinstance(last, ast.Expr):
            value = eval(compile(ast.Expression(last.value), name, "eval"), self.module.__dict__)
            if value is not None and not code.rstrip().endswith(";"):
                print(repr(value))

    def call(self, name: str, argument: object) -> object:
        function: Callable[[object], object] = eval(name, self.module.__dict__)
        return plain(function(argument))


def reopen_streams() -> None:
    """An earlier cell may have closed one, which leaves its descriptor open."""
    for fd, name in [(1, "stdout"), (2, "stderr")]:
        with contextlib.suppress(Exception):
            if getattr(sys, name) is None or getattr(sys, name).closed:
                stream = io.FileIO(fd, "w", closefd=False)
                text = io.TextIOWrapper(stream, "utf-8", "backslashreplace", write_through=True)
                setattr(sys, name, text)


def refuse_input(prompt: object = "") -> NoReturn:
    raise EOFError("there is no input to read")


def plain(value: object, depth: int = 0) -> object:
    """Reduces a result to JSON data, so that no method of its own takes part in a comparison."""
    if depth > 16:
        raise TypeError("the result is nested too deeply")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, float) and not np.isfinite(value):
        return repr(value)
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(f"the result holds a {type(value).__name__}; use lists and numbers")


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Interrupts Python code after so much CPU time, and keeps its variables. Rust ends a session
    that ignores this, or sleeps."""

    def interrupt(*_: object) -> NoReturn:
        raise TimeLimit(f"the code ran for more than {seconds:g} seconds and was stopped")

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def describe(error: BaseException) -> str:
    """A traceback with only the frames of the cells, which also keeps this machine's paths out."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [
        f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}\n'
        for frame in frames
        if frame.filename.startswith("<cell ")
    ][-MAX_FRAMES:]
    if lines:
        lines.insert(0, "Traceback (most recent call last):\n")
    if isinstance(error, TimeLimit):
        lines.append(f"TimeoutError: {error}")
    elif isinstance(error, MemoryError):
        lines.append(f"MemoryError: {str(error) or 'the code needs more memory than it may use'}")
    else:
        lines += traceback.format_exception_only(error)
    text = "".join(lines).rstrip().encode(errors="replace").decode()
    return text if len(text) <= 8192 else f"{text[:4096]} ... {text[-4096:]}"


if __name__ == "__main__":
    serve_parent(*sys.argv[1:])
