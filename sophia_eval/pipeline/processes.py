"""The processes that `torchrun` or `accelerate launch` started, or this one alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState

_LONGEST_WAIT = timedelta(weeks=1)  # one process's share may take hours longer than another's


@contextmanager
def joined() -> Iterator[Any]:
    """None of them leaves before all are done, since the first serves the others' connections."""
    group = PartialState(cpu=not torch.cuda.is_available(), timeout=_LONGEST_WAIT)
    yield group
    group.wait_for_everyone()
