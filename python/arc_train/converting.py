"""Loads the user's function that `sft.convert` names, which converts a record into a trace.

The function runs outside the sandbox, in the process that reads the traces.
"""

import contextlib
import json
import sys
from collections.abc import Callable

from arc_train import user_code
from arc_train.errors import BadInput

CONFIG_KEY = "sft.convert"


def load(name: str) -> Callable[[str], str]:
    """Imports the function `name`, and wraps it to take and return JSON text."""
    function, _ = user_code.load(CONFIG_KEY, name)

    def convert(record: str) -> str:
        try:
            # Anything that the function prints must not mix with the command's data on stdout.
            with contextlib.redirect_stdout(sys.stderr):
                return json.dumps(function(json.loads(record)))
        except (Exception, SystemExit) as error:
            cause = f"{name} failed: {user_code.account(error)}"
            raise BadInput(cause, f"fix the function that `{CONFIG_KEY}` names") from error

    return convert
