"""Browses the library, from the functions' own docstrings."""

import inspect
import sys
from collections.abc import Callable

_TOPICS = ["transforms", "objects", "symmetry", "colours", "patterns", "rays", "recovery"]


def _members(topic: str) -> dict[str, Callable[..., object]]:
    module = sys.modules[f"{__package__}.{topic}"]
    own = {name: each for name, each in vars(module).items() if not name.startswith("_")}
    return {
        n: each for n, each in own.items() if getattr(each, "__module__", "") == module.__name__
    }


def _entry(name: str, member: Callable[..., object]) -> str:
    parameters = inspect.signature(member).parameters.values()
    bare = [each.replace(annotation=inspect.Parameter.empty) for each in parameters]
    return f"{name}{inspect.Signature(bare)}: {' '.join((member.__doc__ or '').split())}"


def lookup_util(query: str = "") -> str:
    """Lists the topics, or describes a topic, a function, or all functions that mention a word."""
    query = query.strip().removeprefix("arc_utils.").lower().replace("color", "colour")
    about = {topic: sys.modules[f"{__package__}.{topic}"].__doc__ for topic in _TOPICS}
    if query in _TOPICS:
        return "\n".join([str(about[query]), *(_entry(*each) for each in _members(query).items())])
    entries = {n.lower(): _entry(n, each) for t in _TOPICS for n, each in _members(t).items()}
    if query in entries:
        return entries[query]
    found = [entry for entry in entries.values() if query and query in entry.lower()]
    overview = [f"{topic}: {about[topic]} {', '.join(_members(topic))}" for topic in _TOPICS]
    return "\n".join(found or overview)
