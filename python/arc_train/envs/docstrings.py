"""Parses a tool's Google-style docstring.

The rules are those of `get_json_schema` in transformers, oddities included, so that a tool gets the
same schema in the prompt here as it does in TRL.
"""

import re
from typing import NamedTuple

SECTION_HEADING = re.compile(r"(Args|Returns|Raises):")
# A line such as `name: text` or `name (type): text`.
ARGUMENT_LINE = re.compile(r"(?P<indent>\s*)(?P<name>\w+)\s*(?:\([^()]*\))?:(?P<text>.*)")


class Docstring(NamedTuple):
    # The text before the first heading.
    summary: str
    # Each argument's description, on one line.
    arguments: dict[str, str]
    returns: str | None


def parse_docstring(docstring: str) -> Docstring:
    """Splits the docstring at each `Args:`, `Returns:` and `Raises:`, even within a line.

    A section counts only if a line break follows its heading. So `Returns: the sum` is dropped.
    """
    summary, *pieces = SECTION_HEADING.split(docstring)
    headings = pieces[::2]
    bodies = pieces[1::2]
    sections = {
        heading: body
        for heading, body in zip(headings, bodies, strict=True)
        if body.startswith("\n")
    }

    arguments = _parse_arguments(sections.get("Args", ""))
    returns = sections["Returns"].strip() if "Returns" in sections else None
    return Docstring(summary.strip(), arguments, returns)


def _parse_arguments(section: str) -> dict[str, str]:
    """A line continues the previous argument if it is indented deeper, or names no argument."""
    lines_by_argument: dict[str, list[str]] = {}
    # Lines before the first argument go into this list, which is dropped.
    current_lines: list[str] = []
    # Deeper than any line, so that the first argument may have any indentation.
    current_indent = len(section)

    for line in section.splitlines():
        match = ARGUMENT_LINE.match(line)
        if match and len(match["indent"]) <= current_indent:
            current_indent = len(match["indent"])
            current_lines = lines_by_argument.setdefault(match["name"], [])
            current_lines.append(match["text"].strip())
        else:
            current_lines.append(line.strip())

    return {name: " ".join(filter(None, lines)) for name, lines in lines_by_argument.items()}
