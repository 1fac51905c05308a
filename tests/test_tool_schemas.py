"""The JSON schemas of users' tools, compared with `get_json_schema` of transformers."""

import enum
import json
from typing import Any, Literal, Optional

import pytest
from arc_train import BadInput
from arc_train.envs.schemas import schema_of
from transformers.utils import get_json_schema


class Colour(enum.Enum):
    RED = "red"
    OTHER = 2


HINTS = [
    int,
    float,
    str,
    bool,
    Any,
    list,
    dict,
    tuple,
    Colour,
    Literal["a", "b"],
    Literal[1, None],
    list[int],
    list[list[str]],
    dict[str, float],
    tuple[int, str],
    Optional[int],  # noqa: UP045
    str | int,
    list | tuple,
    int | str | None,
    list[int] | str,
    Literal["a"] | None,
    dict[str, list[int] | None],
    list[Colour],
]
DOCSTRINGS = [
    "Does it.\n\nArgs:\n    a: The first.\n    b: The second.",
    "Does it,\nat length.\n\nAnd more.\n\nArgs:\n    b (int): Two\n        lines: really.\n\n"
    "    a: One.\n\nReturns:\n    The sum,\n    or so.\n\nRaises:\n    ValueError: Never.",
    'Does it.\nArgs:\n  a: A drink (choices: [" tea", "coffee"])\n  b:\n    Below.\nReturns: It.',
]


@pytest.mark.parametrize("docstring", DOCSTRINGS)
def test_schemas_match_transformers_including_the_order_of_keys(docstring):
    for hint in HINTS:
        for result in [{}, {"return": hint}, {"return": None}, {"return": Exception}]:

            def tool(a, *, b=1):
                pass

            tool.__doc__ = docstring
            tool.__annotations__ = {"a": hint, "b": "int", **result}
            assert json.dumps(schema_of(tool)) == json.dumps(get_json_schema(tool))


@pytest.mark.parametrize("hint", [bytes, Exception, set[int], tuple[int], tuple[int, ...]])
def test_a_type_hint_that_transformers_refuses_is_refused_with_its_parameter(hint):
    def tool(a):
        """Does it.

        Args:
            a: The first.
        """

    tool.__annotations__ = {"a": hint}
    with pytest.raises(Exception, match=r"type hint|type hints"):
        get_json_schema(tool)
    with pytest.raises(BadInput, match="tool` has no schema for `a`"):
        schema_of(tool)
