"""Loads the function that `sft.convert` names. It is the user's own code, and runs in the process
that reads the traces."""

import contextlib
import json
import sys
from collections.abc import Callable

from arc_train import user_code
from arc_train.errors import BadInput

KEY = "sft.convert"


def load(name: str) -> Callable[[str], str]:
    """The function, as one from JSON to JSON."""
    function, _ = user_code.load(KEY, name)

    def convert(record: str) -> str:
        try:
            # What it prints must not mix with the data on stdout.
            with contextlib.redirect_stdout(sys.stderr):
                return json.dumps(function(json.loads(record)))
        except (Exception, SystemExit) as error:
            raise BadInput(f"{name} failed: {user_code.account(error)}", "mend it") from error

    return convert
