"""Settings for the models that we know: the paper's three, and the SmolLM family."""

from dataclasses import dataclass, field

from sophia_eval.errors import SophiaError

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAPER_EMBEDDER = "Qwen/Qwen3-4B-Base"


@dataclass(frozen=True)
class Preset:
    embedder: str = PAPER_EMBEDDER
    layers: str | None = None  # None: the upper half
    alpha: float | None = None  # None: calibrated by `build`
    sampling: dict[str, float] = field(default_factory=dict)  # where the generation config recommends none


_SMOLLM2 = Preset("HuggingFaceTB/SmolLM2-135M", sampling={"temperature": 0.2, "top_p": 0.9})
_GEMMA = Preset(layers="17-34", alpha=0.025)
_PRESETS = {
    "qwen/qwen3-4b-thinking-2507": Preset(layers="18-35", alpha=0.05),
    "qwen/qwen3-32b": Preset(layers="18-35", alpha=0.05),
    "google/gemma-4-e2b": _GEMMA,
    "google/gemma-4-e2b-it": _GEMMA,
    "huggingfacetb/smollm3-3b": Preset(_SMOLLM2.embedder),
    **{f"huggingfacetb/smollm2-{size}-instruct": _SMOLLM2 for size in ("135m", "360m", "1.7b")},
}


def preset(model: str) -> Preset:
    return _PRESETS.get(model.lower(), Preset())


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


def choose_layers(model: str, depth: int, spec: str | int | None) -> tuple[int, ...]:
    """The layers to patch: those asked for, else the paper's for this model, else the upper half."""
    spec = preset(model).layers if spec is None else spec
    layers = tuple(range(depth // 2, depth)) if spec is None else parse_layers(spec)
    if layers[-1] >= depth:
        raise SophiaError(f"layers {spec} are out of range for {model}: choose within 0-{depth - 1}")
    return layers


def probe_layer(layers: tuple[int, ...]) -> int:
    """The layer that a gate reads: below the patched ones, so that steering cannot move it."""
    return max(layers[0] - 1, 0)


def recorded_layers(layers: tuple[int, ...]) -> tuple[int, ...]:
    """The probe layer, then the patched ones."""
    return tuple(sorted({probe_layer(layers), *layers}))
