"""Decoder blocks of the Llama family on a CPU, in a dozen calls where transformers makes ninety.

With few rows, those calls take as long as the arithmetic. `Runner` checks the result against the model's own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sophia_eval.engine.model import Model
from sophia_eval.engine.native.attention import Pass
from sophia_eval.engine.native.cpu import fused, linear
from sophia_eval.engine.native.cpu.lanes import as_array
from sophia_eval.engine.native.cpu.linear import PackedLinear, Product, Replacements
from sophia_eval.engine.native.lending import lent

_FAMILY = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")}
_PARTS = {"Linear", "PackedLinear", "SiLU", "SiLUActivation", "_TokenByToken"}  # besides those of the model's own file
_PRODUCTS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


class _Norm:
    def __init__(self, module: Any) -> None:
        self.settings = module.weight.detach().numpy(), module.variance_epsilon

    def __call__(self, rows: Tensor) -> Tensor:
        out = torch.empty_like(rows)
        fused.normalise(rows.numpy()[:, None], 0, 1, *self.settings, out.numpy()[:, None])
        return out


class FusedBlock:
    """Stands in for a block's `forward`. Hooks on the block itself still run."""

    def __init__(self, block: Any, products: list[Product]) -> None:
        attention = block.self_attn
        self._to_heads, self._from_heads, self._widen, self._narrow = products
        self._first_norm, self._second_norm = _Norm(block.input_layernorm), _Norm(block.post_attention_layernorm)
        self._size, self._scale = attention.head_dim, attention.scaling
        queries, keys, _ = (width // self._size for width in self._to_heads.sizes)
        self._rotated = queries + keys if getattr(attention, "use_rope", True) else 0  # SmolLM3 skips some layers
        self._head_norms = [
            (first, last, *_Norm(getattr(attention, name)).settings)
            for name, first, last in (("q_norm", 0, queries), ("k_norm", queries, queries + keys))
            if hasattr(attention, name)
        ]

    def forward(self, hidden: Tensor, *, position_embeddings: Any, sophia_pass: Pass, **_: Any) -> Tensor:
        """`hidden` is [1, token, width]."""
        rows = hidden[0].contiguous()
        heads = self._to_heads(self._first_norm(rows)).view(len(rows), -1, self._size)
        array = heads.numpy()
        for settings in self._head_norms:
            fused.normalise(array, *settings, array)
        fused.add_positions(array, self._rotated, *(each.numpy()[0] for each in position_embeddings))
        plan, _stores, keys, values = sophia_pass.next_layer()
        fused.remember(array, as_array(keys), as_array(values), plan.page.numpy(), plan.slot.numpy())
        mixed = plan.attend(heads[:, : -2 * keys.shape[1]], keys, values, self._scale)
        rows = self._from_heads(mixed.flatten(1)).add_(rows)
        gated = rows.new_empty(len(rows), self._widen.sizes[0])
        fused.gate(self._widen(self._second_norm(rows)).numpy(), gated.numpy())
        return self._narrow(gated).add_(rows)[None]


def fused_blocks(model: Model, twins: Replacements) -> dict[nn.Module, FusedBlock]:
    """For the blocks that are as transformers made them, and whose linear layers are packed."""
    if model.dtype != "float32":
        return {}
    found = {}
    for block in filter(_is_plain, model.blocks):
        products = [_product([block.get_submodule(name) for name in names], twins) for names in _PRODUCTS]
        if all(products):
            found[block] = FusedBlock(block, list(filter(None, products)))
    return found


def _is_plain(block: nn.Module) -> bool:
    """A part that someone has hooked or replaced must really run."""
    kind, (_, *parts) = type(block), block.modules()
    known = kind.__name__ in _FAMILY and kind.__module__.startswith("transformers.")
    return (
        known
        and all(type(part).__module__ == kind.__module__ or type(part).__name__ in _PARTS for part in parts)
        and not any("forward" in vars(part) for part in (block, *parts))
        and not any(part._forward_hooks or part._forward_pre_hooks for part in parts)
    )


def _product(layers: list[Any], twins: Replacements) -> Product | None:
    packed = (twins.get(layer, layer) for layer in layers)
    first, *others = (each.product if isinstance(each, PackedLinear) else None for each in packed)
    return first if all(each is first for each in others) else None


class FasterParts:
    """Packed twins of a model's linear layers, and fused blocks, which stand in for its own while we run it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._twins, self._packed_at = linear.packed_copies(model.network), model.version

    @contextmanager
    def lent(self, fuse: bool) -> Iterator[None]:
        model = self._model
        if self._twins and self._packed_at != model.version:  # its owner has trained it since
            self._twins.clear()
            self._twins, self._packed_at = linear.packed_copies(model.network), model.version
        blocks = fused_blocks(model, self._twins) if fuse else {}
        with lent({part: twin.forward for twins in (blocks, self._twins) for part, twin in twins.items()}):
            yield
