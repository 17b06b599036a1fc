"""Holding a model that we loaded in one copy on a CPU: 16-bit or int8 weights, and float32 for all else."""

import copy
import ctypes
import mmap
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.activations import ACT2CLS

from sophia_eval.engine.native.cpu import kernels, linear

_ACTIVATIONS = tuple(kind[0] if isinstance(kind, tuple) else kind for kind in ACT2CLS.values())


class _NarrowEmbedding(nn.Module):
    """A table that stays in 16 bits. The model's own module sees just the rows asked for, in float32."""

    def __init__(self, original: nn.Embedding) -> None:
        super().__init__()
        self.register_buffer("weight", original.weight.detach().clone())
        original.weight, original.padding_idx = nn.Parameter(torch.empty(0)), None
        self.original = original

    def forward(self, tokens: Tensor) -> Tensor:
        rows = {"weight": self.get_buffer("weight")[tokens.flatten()].float()}
        return torch.func.functional_call(self.original, rows, torch.arange(tokens.numel()).view(tokens.shape))


class _TokenByToken(nn.Module):
    """Threads split a tensor at any element, and torch rounds the last few of each part differently."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(-1, hidden.shape[-1])
        return torch.stack([self.activation.forward(row) for row in rows]).view(hidden.shape)


@torch.no_grad()
def compact(network: Any, quantize: str | None) -> None:
    """Convert, in place, a network that was loaded in its checkpoint's dtype. Raises if it can then no longer run."""
    # A buffer that the model computes, such as Gemma's embedding scale, has been rounded to that dtype.
    with init_empty_weights():
        exact = type(network)._from_config(copy.deepcopy(network.config), dtype=torch.float32)
    stored = network.state_dict().keys()
    for name, buffer in exact.named_buffers():
        if name not in stored:
            network.get_buffer(name).data = buffer

    vocabulary = network.get_input_embeddings().num_embeddings
    _replace(network, lambda part: _is_narrow_table(part, vocabulary), _NarrowEmbedding)
    groups, packed = linear.sibling_groups(network), linear.Replacements()
    users = Counter(weight.data_ptr() for _, weight in network.named_parameters(remove_duplicate=False))
    for group in sorted(groups, key=lambda group: -group[0].weight.numel()):  # packing takes room: the largest first
        packed |= linear.pack(group, kernels.int8 if quantize else kernels.sixteen_bit)
        for layer in group:
            if users[layer.weight.data_ptr()] == 1:
                _give_up_pages(layer.weight)
            del layer.weight
    _replace(network, packed.__contains__, packed.__getitem__)
    for part in network.modules():
        if not isinstance(part, _NarrowEmbedding):
            for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
                tensor.data = tensor.data.float() if tensor.is_floating_point() else tensor.data
    if quantize:  # rounding to integers turns a change in the last bit into another response
        _replace(network, lambda part: isinstance(part, _ACTIVATIONS), _TokenByToken)
    network.tie_weights = lambda *_, **__: None  # the head no longer has a weight to tie
    network(torch.tensor([[0, 1]]), use_cache=False)


def _is_narrow_table(part: nn.Module, vocabulary: int) -> bool:
    return isinstance(part, nn.Embedding) and part.num_embeddings == vocabulary and part.weight.itemsize == 2


def _replace(network: nn.Module, wanted: Callable[[Any], bool], make: Callable[[Any], nn.Module]) -> None:
    made: dict[nn.Module, nn.Module] = {}
    for name, part in list(network.named_modules(remove_duplicate=False)):
        if wanted(part):
            network.set_submodule(name, made[part] if part in made else made.setdefault(part, make(part)))


def _give_up_pages(weight: Tensor) -> None:
    """transformers maps a checkpoint's file, whose pages would all stay resident until its last tensor is gone."""
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform != "win32" and weight.is_contiguous() and size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
