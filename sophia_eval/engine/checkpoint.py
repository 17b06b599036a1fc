"""Knowing a model by its checkpoint: every stored weight, and the settings that decide what they compute."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from sophia_eval.hashing import digest

_FILES = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# A list, and not the whole configuration, because each release of transformers adds settings with defaults.
_SETTINGS = (
    *("model_type", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts_per_tok"),
    *("rope_parameters", "rope_theta", "rope_scaling", "partial_rotary_factor", "rotary_pct", "no_rope_layers"),
    *("layer_types", "sliding_window", "hidden_act", "hidden_activation", "activation_function"),
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "attn_logit_softcapping", "final_logit_softcapping"),
    *("query_pre_attn_scalar", "embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"),
)
_NO_EFFECT = (("rope_type", "default"), ("type", "default"), ("partial_rotary_factor", 1), ("factor", 1))


@dataclass(frozen=True)
class Checkpoint:
    files: tuple[Path, ...]
    versions: tuple[tuple[int, ...], ...]  # of the files, so that a hash is reused only while they stay as they are

    @staticmethod
    def find(name: str, use_safetensors: bool | None = None, **hub: Any) -> "Checkpoint | None":
        """The files that transformers would load, downloaded if need be. None if they are laid out in another way."""
        for file in _FILES if use_safetensors else _PICKLES if use_safetensors is False else _FILES + _PICKLES:
            if found := cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub):
                paths = [Path(found)]
                if file.endswith(".json"):
                    shards = sorted(set(json.loads(paths[0].read_bytes())["weight_map"].values()))
                    paths = [Path(cached_file(name, shard, **hub)) for shard in shards]
                stats = (path.stat() for path in paths)
                return Checkpoint(tuple(paths), tuple((each.st_ino, each.st_size, each.st_ctime_ns) for each in stats))
        return None

    @property
    def revision(self) -> str | None:
        """The commit, for files in the hub's cache."""
        parts = self.files[0].parts
        return parts[parts.index("snapshots") + 1] if "snapshots" in parts else None

    def shards(self) -> Iterator[dict[str, Tensor]]:
        """They are mapped, and read only when used."""
        return (load_state_dict(str(path)) for path in self.files)

    @cached_property
    def narrow_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype of its weights, if they all have the same."""
        dtypes = {tensor.dtype for shard in self.shards() for tensor in shard.values() if tensor.is_floating_point()}
        return dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else None

    def fingerprint(self, config: Any) -> str:
        return _fingerprint(_stored_hashes(self), config)

    def holds(self, network: Any) -> bool:
        """Whether a model that someone else loaded has just these weights, in whatever dtype."""
        loaded = _as_saved(network)
        for shard in self.shards():
            for stored_name, stored in shard.items():
                name = stored_name if stored_name in loaded else f"{network.base_model_prefix}.{stored_name}"
                weight = loaded.pop(name, None)
                if not (weight is None or weight.is_meta or torch.equal(weight.cpu(), stored.to(weight.dtype))):
                    return False
        return not loaded


def fingerprint_as_loaded(network: Any) -> str:
    """What a checkpoint of this network would have, if it were saved now."""
    return _fingerprint(_hashes(_as_saved(network)), network.config)


def sample_fingerprint(weights: Iterable[Tensor]) -> str:
    """The fingerprint of format 1: 61 weights of each of the decoder's tensors, in any order."""
    hashes = set()
    for tensor in weights:
        if not tensor.is_meta:
            sample = tensor.detach().flatten()[:: max(tensor.numel() // 61, 1)].cpu().bfloat16().float()
            hashes.add(hashlib.sha256(torch.where(sample.abs() < 1e-3, 0, sample).numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:16]


def _as_saved(network: Any) -> dict[str, Tensor]:
    """By their names in a checkpoint, with tied weights once."""
    tied = dict(network.named_parameters(remove_duplicate=False)).keys() - dict(network.named_parameters()).keys()
    return revert_weight_conversion(
        network, {name: each for name, each in network.state_dict().items() if name not in tied}
    )


@cache
def _stored_hashes(checkpoint: Checkpoint) -> dict[str, str]:
    return {name: value for shard in checkpoint.shards() for name, value in _hashes(shard).items()}


def _hashes(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    def one(tensor: Tensor) -> str:
        if tensor.is_meta:
            return "offloaded"
        # Rounded to bfloat16, so that a copy saved in float32 is the same model.
        values = tensor.detach().cpu().to(torch.bfloat16 if tensor.is_floating_point() else tensor.dtype)
        return hashlib.sha256(values.contiguous().flatten().view(torch.uint8).numpy().data).hexdigest()

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return dict(zip(tensors, threads.map(one, tensors.values()), strict=True))


def _fingerprint(hashes: Mapping[str, str], config: Any) -> str:
    body = {name: value for name, value in hashes.items() if "lm_head" not in name}
    # Some checkpoints store a tied head again, and others leave it out.
    weights = body | {name: value for name, value in hashes.items() if value not in body.values()}
    text = config.get_text_config()
    # transformers refuses to give a setting that varies by layer. The weights' shapes hold what its default lacks.
    settings = {name: vars(text)[name] if name in vars(text) else getattr(text, name, None) for name in _SETTINGS}
    return digest(weights, _plain(settings))


def _plain(value: Any) -> Any:
    """Without what a newer release might spell out, and with 1 and 1.0 alike."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items() if each is not None and (key, each) not in _NO_EFFECT}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return float(value) if isinstance(value, int | float) else str(value)
