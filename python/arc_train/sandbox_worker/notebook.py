"""Runs a model's code as a notebook would: cell by cell, with variables that last.

The model reads the error texts in this file as the results of its tool calls.
"""

import ast
import contextlib
import io
import linecache
import random
import signal
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

MAX_TRACEBACK_FRAMES = 6
MAX_TRACEBACK_CHARACTERS = 8192
MAX_RESULT_DEPTH = 16


class TimeLimit(BaseException):
    """Not an `Exception`, so that `except Exception` in a cell's loop does not swallow it."""


class Notebook:
    def __init__(self, ask: Callable[[object], object]) -> None:
        self.ask = ask
        self.cell_count = 0

        # Cells run in a real `__main__`, because dataclasses and pickle look classes up there.
        self.module = types.ModuleType("__main__")
        sys.modules["__main__"] = self.module
        self.variables = vars(self.module)
        self.variables["input"] = refuse_input

    def set_up(self, variables: dict[str, Any], seed: int, module_name: str) -> None:
        self.variables.update(variables)
        self.variables["__name__"] = module_name
        sys.modules[module_name] = self.module

        random.seed(seed)
        np.random.seed(seed % 2**32)
        # `np.random.default_rng()` calls `randbits` for a seed when it is given none.
        vars(np.random.bit_generator)["randbits"] = random.Random(seed).getrandbits

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Carries out `run`, `load` or `call` of `sandbox/src/session.rs`."""
        reopen_stream("stdout", 1)
        reopen_stream("stderr", 2)
        try:
            with time_limit(request["seconds"]):
                if "code" in request:
                    self.run_cell(request["code"])
                    return {}
                if "source" in request:
                    self.load_harness(request["source"])
                    return {}
                return {"value": self.call(request["function"], request["argument"])}
        except BaseException as error:
            return {"error": format_traceback(error)}
        finally:
            with contextlib.suppress(Exception):
                sys.stdout.flush()

    def run_cell(self, code: str) -> None:
        """If the cell ends with an expression and no semicolon, prints the expression's value."""
        self.cell_count += 1
        filename = f"<cell {self.cell_count}>"
        # Tracebacks take their source lines from this cache.
        linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)

        tree = compile(code, filename, "exec", ast.PyCF_ONLY_AST)
        assert isinstance(tree, ast.Module)
        last_expression = pop_last_expression(tree)

        exec(compile(tree, filename, "exec"), self.variables)
        if last_expression is not None:
            value = eval(compile(last_expression, filename, "eval"), self.variables)
            if value is not None and not code.rstrip().endswith(";"):
                print(repr(value))

    def load_harness(self, source: str) -> None:
        self.variables["_ask"] = self.ask
        exec(compile(source, "<harness>", "exec"), self.variables)

    def call(self, name: str, argument: object) -> object:
        function: Callable[[object], object] = eval(name, self.variables)
        return to_json_data(function(argument))


def pop_last_expression(tree: ast.Module) -> ast.Expression | None:
    """If the last statement is an expression, removes it from `tree` and returns it."""
    last_statement = tree.body[-1] if tree.body else None
    if not isinstance(last_statement, ast.Expr):
        return None
    tree.body.pop()
    return ast.Expression(last_statement.value)


def reopen_stream(name: str, descriptor: int) -> None:
    """Restores `sys.stdout` or `sys.stderr` if an earlier cell closed it. Closing such a stream
    leaves its descriptor open."""
    with contextlib.suppress(Exception):
        stream = getattr(sys, name)
        if stream is None or stream.closed:
            raw = io.FileIO(descriptor, "w", closefd=False)
            reopened = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            setattr(sys, name, reopened)


def refuse_input(prompt: object = "") -> NoReturn:
    raise EOFError("there is no input to read")


def to_json_data(value: object, depth: int = 0) -> object:
    """Reduces a result to JSON data. A result thus cannot pass a comparison with the right answer
    by bringing its own `__eq__`."""
    if depth > MAX_RESULT_DEPTH:
        raise TypeError("the result is nested too deeply")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()

    if isinstance(value, list | tuple):
        return [to_json_data(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {str(key): to_json_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, float) and not np.isfinite(value):
        return repr(value)
    if isinstance(value, str):
        return replace_surrogates(value)
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(f"the result holds a {type(value).__name__}; use lists and numbers")


def replace_surrogates(text: str) -> str:
    """Rust accepts only valid Unicode, and a Python string may hold lone surrogates."""
    return text.encode(errors="replace").decode()


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises `TimeLimit` in the running code after `seconds` of CPU time, which keeps the session's
    variables. Rust kills a session that ignores the exception, or that sleeps."""

    def interrupt(*_: object) -> NoReturn:
        raise TimeLimit(f"the code ran for more than {seconds:g} seconds and was stopped")

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def format_traceback(error: BaseException) -> str:
    """A traceback with only the cells' frames, which also keeps the machine's paths out of it."""
    frames = traceback.extract_tb(error.__traceback__)
    cell_frames = [frame for frame in frames if frame.filename.startswith("<cell ")]

    lines = ["Traceback (most recent call last):\n"] if cell_frames else []
    for frame in cell_frames[-MAX_TRACEBACK_FRAMES:]:
        lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n')
        lines.append(f"    {frame.line}\n")

    if isinstance(error, TimeLimit):
        lines.append(f"TimeoutError: {error}")
    elif isinstance(error, MemoryError):
        lines.append(f"MemoryError: {str(error) or 'the code needs more memory than it may use'}")
    else:
        lines += traceback.format_exception_only(error)

    text = replace_surrogates("".join(lines).rstrip())
    if len(text) <= MAX_TRACEBACK_CHARACTERS:
        return text
    half = MAX_TRACEBACK_CHARACTERS // 2
    return f"{text[:half]} ... {text[-half:]}"
