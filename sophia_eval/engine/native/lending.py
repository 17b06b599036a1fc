"""Standing in for parts of a model while we run it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def lent(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give each module another `forward`. The caller's model is as it was afterwards."""
    before = {module: vars(module)["forward"] for module in forwards if "forward" in vars(module)}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)
        for module, forward in before.items():
            vars(module)["forward"] = forward
