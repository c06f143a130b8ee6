"""Notices where two processes give the same ids to one test's cases in different orders.

Ids such as `dtype0` count places, and a set of dtypes has another order in each process. Split between
two of those, a test could run one case twice and another never, with each id reported exactly once.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Collection, Mapping
from enum import Enum
from types import BuiltinFunctionType, FunctionType
from typing import Any

from podgate.preflight.blame import Blame
from podgate.preflight.text import counted, one_line
from podgate.runner.results import Problem

_TORCH = ("dtype", "device", "layout", "memory_format")
_DEEPEST = 3
_MOST_PARTS = 12
_MOST_NAMED = 50
_MOST_CHARACTERS = 200


def function_of(test_id: str) -> str:
    return test_id.partition("[")[0]


def marks(parameters: Mapping[str, Mapping[str, object]]) -> dict[str, str]:
    """From each id's parameters: for each function, `SET:ORDER`, a digest of its cases and one in order."""
    functions: dict[str, list[str]] = {}
    for test_id in sorted(parameters):
        case = str([_described(value, _DEEPEST) for value in parameters[test_id].values()])
        functions.setdefault(function_of(test_id), []).append(case)
    return {name: f"{_digest(sorted(each))}:{_digest(each)}" for name, each in functions.items()}


def alike(mark: str, other: str) -> bool:
    """The same cases, in whatever order."""
    return mark.partition(":")[0] == other.partition(":")[0]


def shuffled(mark: str, other: str) -> bool:
    """Cases that differ outright, as random ones or a pod's own paths do, are the project's business."""
    return mark != other and alike(mark, other)


def problem(suite: str, functions: Collection[str]) -> Problem:
    """One for the suite, since a single set may feed hundreds of tests."""
    names = sorted(map(one_line, functions))
    more = f" and {counted(len(names) - 1, 'other test')}" if names[1:] else ""
    return Problem(
        Blame.CODE,
        f"{suite}: two processes numbered the cases of {names[0]}{more} in different orders, so some may "
        "not have run. Sort any parameters that come from a set, and seed any that are random.",
        "\n".join(names[:_MOST_NAMED]) if more else "",
    )


def _digest(cases: list[str]) -> str:
    return hashlib.sha256(ascii(cases).encode()).hexdigest()[:12]


def _described(value: Any, depth: int) -> str:
    """Alike in every process. It asks no unknown object for its repr, which may be slow or an address."""
    kind = type(value)
    if kind is str or kind is bytes:
        return repr(value[:_MOST_CHARACTERS])
    if kind is int:
        return hex(value)  # Python refuses to write a very long one in decimal.
    if kind is float or kind is bool:
        return repr(value)
    if kind.__module__ == "torch" and kind.__name__ in _TORCH:
        return repr(value)
    if issubclass(kind, Enum):
        return str(value.name)
    if issubclass(kind, type | FunctionType | BuiltinFunctionType):
        return str(value.__name__)
    if depth and kind is dict:
        return _described(list(itertools.islice(value.items(), _MOST_PARTS)), depth)
    if depth and issubclass(kind, list | tuple):
        parts = itertools.islice(value, _MOST_PARTS)
        return f"({','.join(_described(part, depth - 1) for part in parts)})"
    return kind.__name__
