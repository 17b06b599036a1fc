"""Matrix products for a CPU. Each kernel packs its weights [output, input] once, and maps rows [token, input]."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from sophia_eval.engine.native.cpu import fused
from sophia_eval.engine.native.cpu.lanes import HAS_AVX2, LANES, PANEL, WORDS, as_array
from sophia_eval.reasoning.states import Array

Kernel = Callable[[Tensor], Tensor]

_TYPICAL_ROWS = 64
_BLOCK = 2**18  # weights converted at a time, so that the work stays in the processor's cache


def _blocks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(_BLOCK // weight.shape[1], 1))


def repacked(weight: Tensor) -> Kernel:
    """The weights in their own dtype, in the order that oneDNN reads fastest."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, packed, None, "none", [], "")


def sixteen_bit(weight: Tensor) -> Kernel:
    """Weights that stay in 16 bits, with arithmetic in float32."""
    fused.use_torch_threads()
    padded = torch.nn.functional.pad(weight.detach(), (0, 0, 0, -len(weight) % PANEL))
    panels = as_array(padded.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous())
    outputs, width = len(weight), len(padded)

    def multiply(rows: Tensor) -> Tensor:
        out = torch.empty(len(rows), width)
        fused.multiply(rows.detach().contiguous().numpy(), panels, out.numpy())
        return out if width == outputs else out[:, :outputs].contiguous()

    return multiply


def int8(weight: Tensor) -> Kernel:
    """Integer weights and inputs, with a scale for each output channel and for each token.

    Both are first turned by one orthogonal matrix. That keeps their product, and spreads the few very large channels
    that would otherwise set the scale. It needs no calibration text, and no token's result depends on another's.
    """
    fused.use_torch_threads()
    rounded = [_round(block.float(), 127, 0) for block in _blocks(weight)]
    integers = torch.cat([values.view(torch.int8) for values, _ in rounded])
    largest = _largest_input()
    # Without VNNI, oneDNN packs the weights again in each call, which takes far longer than a product with few rows.
    pack = _avx2_product if largest < 127 and HAS_AVX2 and weight.shape[1] % 4 == 0 else _onednn_product
    product = pack(integers, torch.cat([scales for _, scales in rounded]).flatten(), largest + 1)

    def multiply(rows: Tensor) -> Tensor:
        values, scales = _round(rows, largest, largest + 1)
        return product(values).mul_(scales)

    return multiply


@cache
def _hadamard(size: int) -> Array:
    """A flat matrix [LANES, LANES] that turns each `size` channels together."""
    return np.kron(np.eye(LANES // size), scipy.linalg.hadamard(size) / size**0.5).astype(np.float32).ravel()


def _round(rows: Tensor, largest: int, zero: int) -> tuple[Tensor, Tensor]:
    """The turned rows as bytes, within `largest` of `zero`, and the scale [row, 1] that gives them back."""
    values, scales = torch.empty(rows.shape, dtype=torch.uint8), torch.empty(len(rows), 1)
    turn = _hadamard(math.gcd(rows.shape[1], LANES))
    fused.rotate_and_round(rows.detach().contiguous().numpy(), turn, largest, zero, values.numpy(), scales.numpy())
    return values, scales


def _onednn_product(weight: Tensor, scales: Tensor, zero: int) -> Kernel:
    """For rows of bytes in which `zero` stands for 0. The weights have a scale for each output."""
    packed = torch.ops.onednn.qlinear_prepack(weight, [_TYPICAL_ROWS, weight.shape[1]])
    zeros = torch.zeros(len(weight), dtype=torch.long)
    return lambda values: torch.ops.onednn.qlinear_pointwise(
        values, 1.0, zero, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _avx2_product(weight: Tensor, scales: Tensor, zero: int) -> Kernel:
    """The same bits as `_onednn_product`, for inputs of 7 bits."""
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % WORDS))
    panels = padded.view(torch.int32).unflatten(0, (-1, WORDS)).transpose(1, 2).contiguous().view(torch.float32).numpy()
    starts = (-zero * padded.numpy().sum(1, dtype=np.int32)).view(np.float32)

    def multiply(values: Tensor) -> Tensor:
        sums = torch.empty(len(values), len(starts), dtype=torch.int32)
        fused.multiply_bytes(values.view(torch.int32).numpy(), panels, starts, sums.view(torch.float32).numpy())
        return sums[:, : len(scales)].float().mul_(scales)

    return multiply


@cache
def _largest_input() -> int:
    """Without VNNI instructions, pairs of products are added in 16 bits. Inputs of 7 bits then keep the sums exact."""
    worst = _onednn_product(torch.full((64, 64), 127, dtype=torch.int8), torch.ones(64), 128)
    return 127 if (worst(torch.full((4, 64), 255, dtype=torch.uint8)) == 64 * 127**2).all() else 63
