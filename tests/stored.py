"""For the tests of released formats."""


def holds(new, old):
    """Whether every stored value is there, under its name."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items() if key not in ("format", "hash"))
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old
