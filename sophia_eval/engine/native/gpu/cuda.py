"""The calls that only CUDA can answer: capturing a graph, compiling a block, and the settings of cuBLAS."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shapes

_PRECISIONS = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("bf16", "fp16")]


class Capture:
    """Makes CUDA graphs that share their working memory, so that one's output holds only until another is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory: Any = None

    def __call__(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        work()  # anything that compiles does so now
        with torch.cuda.device(self._device):
            self._memory = self._memory or torch.cuda.graph_pool_handle()
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # not torch.cuda.graph, which empties the allocator's cache each time
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    output = work()
                finally:
                    graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For any number of tokens, and with kernels that are not chosen by timing them."""
    # Else a number of tokens that equals a head's size would get kernels of its own, which may round differently.
    unrelated_sizes = shapes.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    return unrelated_sizes(torch.compile(function, dynamic=True, options={"deterministic": True}))


@contextmanager
def unsplit_products(device: torch.device) -> Iterator[None]:
    """A product that is split along its sum rounds by its number of rows. The caller's settings come back after."""
    backend, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    library = backend.preferred_blas_library()
    before = {name: (getattr(matmul, name), getattr(matmul, f"{name}_split_k")) for name in _PRECISIONS}
    try:
        backend.preferred_blas_library("cublaslt")
        for name in _PRECISIONS:
            setattr(matmul, name, (False, False))
        with torch.cuda.device(device):
            yield
    finally:
        for name, value in before.items():
            setattr(matmul, name, value)
        backend.preferred_blas_library(library)
