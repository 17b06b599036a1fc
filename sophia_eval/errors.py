"""The one exception that users are meant to see."""

import difflib
from collections.abc import Collection


class SophiaError(Exception):
    """A fault that the user can mend. The message is one line that names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


def require_choice(kind: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not among the choices, and suggest the nearest."""
    if value in choices:
        return
    near = difflib.get_close_matches(str(value), list(choices), n=1)
    remedy = f"did you mean {near[0]!r}?" if near else f"use one of {', '.join(sorted(choices))}"
    raise SophiaError(f"unknown {kind} {value!r}: {remedy}")
