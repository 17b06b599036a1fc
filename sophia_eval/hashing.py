"""Names and seeds that are the same in every process and release."""

import hashlib
import json


def digest(*parts: object) -> str:
    """A hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def stable_seed(*parts: object) -> int:
    return int(digest(*parts), 16) >> 1
