"""Settings for the models that we know: the paper's three, and the SmolLM family."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sophia_eval.errors import SophiaError

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAPER_EMBEDDER = "Qwen/Qwen3-4B-Base"


@dataclass(frozen=True)
class Preset:
    embedder: str = PAPER_EMBEDDER
    alpha: float | None = None  # None: calibrated by `build`
    sampling: dict[str, float] = field(default_factory=dict)  # where the generation config recommends none


_SMOLLM2 = Preset("HuggingFaceTB/SmolLM2-135M", sampling={"temperature": 0.2, "top_p": 0.9})
_PRESETS = {
    **dict.fromkeys(("qwen3-4b-thinking-2507", "qwen3-32b"), Preset(alpha=0.05)),
    **dict.fromkeys(("gemma-4-e2b", "gemma-4-e2b-it"), Preset(alpha=0.025)),
    **{f"smollm2-{size}-instruct": _SMOLLM2 for size in ("135m", "360m", "1.7b")},
    "smollm3-3b": Preset(_SMOLLM2.embedder),
}
# The paper patches the upper half of its models, but for Qwen3-32B. By architecture and depth, so under any name.
_PAPERS_LAYERS = {("qwen3", 64): "18-35"}


def preset(model: str) -> Preset:
    """By the last part of a hub id, or by the name of a local copy's folder, also in the hub's cache."""
    name = re.sub(r"/snapshots/\w+$", "", Path(model).as_posix())
    return _PRESETS.get(re.split("/|--", name)[-1].lower(), Preset())


def parse_layers(spec: str | int) -> tuple[int, ...]:
    """`18-35`, `20` or `3+7-9`. Ranges include both ends; a comma would split lm-eval's model arguments."""
    layers: set[int] = set()
    for part in str(spec).split("+"):
        ends = part.split("-")
        if len(ends) > 2 or not all(end.isdecimal() and len(end) < 5 for end in ends) or int(ends[0]) > int(ends[-1]):
            raise SophiaError(f"cannot read layers {spec!r}: write them as 18-35, 20 or 3+7-9")
        layers.update(range(int(ends[0]), int(ends[-1]) + 1))
    return tuple(sorted(layers))


def layers_text(layers: tuple[int, ...]) -> str:
    """As `parse_layers` reads them."""
    unbroken = len(layers) > 1 and len(layers) == layers[-1] - layers[0] + 1
    return f"{layers[0]}-{layers[-1]}" if unbroken else "+".join(map(str, layers))


def choose_layers(config: Any, spec: str | int | None) -> tuple[int, ...]:
    """The layers to patch, for a model's text configuration: those asked for, else the paper's, else the upper half."""
    depth = config.num_hidden_layers
    spec = _PAPERS_LAYERS.get((config.model_type, depth)) if spec is None else spec
    layers = tuple(range(depth // 2, depth)) if spec is None else parse_layers(spec)
    if layers[-1] >= depth:
        raise SophiaError(f"layers {spec} are out of range for this model: choose within 0-{depth - 1}")
    return layers


def probe_layer(layers: tuple[int, ...]) -> int:
    """The layer that a gate reads: below the patched ones, so that steering cannot move it."""
    return max(layers[0] - 1, 0)


def recorded_layers(layers: tuple[int, ...]) -> tuple[int, ...]:
    """The probe layer, then the patched ones."""
    return tuple(sorted({probe_layer(layers), *layers}))
