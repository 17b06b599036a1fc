"""The arguments that users hand on to vLLM, and the releases of it that we know."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from packaging.version import Version

from sophia_eval.errors import SophiaError

KNOWN_RELEASES = ("0.32", "0.36")  # the oldest and the newest whose runner has the seam that the worker uses
# Each of these would read a token before its patch is known, or put a pass's rows in another order.
LOCK_STEP = {
    "async_scheduling": False,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    "speculative_config": None,
    "enable_dbo": False,
    "enable_batch_sharded_sampling": False,
    "kv_sharing_fast_prefill": False,
}
_OURS = ("model", "tokenizer", "worker_cls", "additional_config", "generation_config", "skip_tokenizer_init")
_CHANGE_OUTPUTS = ("quantization", "kv_cache_dtype", "hf_overrides", "load_format")


def check(arguments: Mapping[str, Any]) -> None:
    """What can be refused without importing vLLM."""
    if not find_spec("vllm"):
        raise SophiaError('engine=vllm needs vLLM: `pip install "sophia-eval[vllm]"`, or ".[vllm]" in a clone')
    if arguments.get("dtype", "auto") != "auto":
        raise SophiaError(
            "the dtype is recorded with each result: give it with --dtype, and not among vLLM's arguments"
        )
    for name, value in arguments.items():
        if name in _OURS or (name in LOCK_STEP and (value or None) != (LOCK_STEP[name] or None)):
            raise SophiaError(
                f"steering under vLLM cannot take {name}={value}: leave it out. "
                "For more devices, use tensor_parallel_size or shards"
            )


def check_release(version: str) -> None:
    oldest, newest = (Version(each).release for each in KNOWN_RELEASES)
    if not oldest <= Version(version).release[:2] <= newest:
        raise SophiaError(
            f"we do not know how to steer under vLLM {version}: install a release from {' to '.join(KNOWN_RELEASES)}"
        )


def precision(arguments: Mapping[str, Any]) -> str | None:
    """Those that change a model's outputs, as a label for its results."""
    return " ".join(f"{name}={arguments[name]}" for name in _CHANGE_OUTPUTS if name in arguments) or None
