"""Names and seeds that are the same in every process and release."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any


def _fields(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__slots__}


_ENCODE = json.JSONEncoder(sort_keys=True, default=_fields).encode


def digest(*parts: object) -> str:
    """A hash of JSON values, in which a dataclass with slots counts as the object of its fields."""
    content = hashlib.sha256()
    for text in _in_parts(parts, depth=3):
        content.update(text.encode())
    return content.hexdigest()[:16]


def _in_parts(value: Any, depth: int) -> Iterator[str]:
    """What `json.dumps` gives with sorted keys. A large run's is too long to hold."""
    if isinstance(value, list | tuple) and value and depth and not isinstance(value[0], int):
        for at, each in enumerate(value):
            yield ", " if at else "["
            yield from _in_parts(each, depth - 1)
        yield "]"
    elif depth and value and isinstance(value, dict) and all(isinstance(key, str) for key in value):
        for at, key in enumerate(sorted(value)):
            yield f"{', ' if at else '{'}{_ENCODE(key)}: "
            yield from _in_parts(value[key], depth - 1)
        yield "}"
    else:
        yield _ENCODE(value)


def stable_seed(*parts: object) -> int:
    return int(digest(*parts), 16) >> 1
