"""Checking lm-eval's model and generation arguments, before anything loads."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from sophia_eval.engine.generator import Steering
from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.problems.benchmark import Decoding
from sophia_eval.steering.arms import CONTROLS, METHODS, Arm, Sampling

# HFLM hands what it does not know to `from_pretrained`. These are the ones that make sense there.
_LOADING = ("attn_implementation", "cache_dir", "device_map", "local_files_only", "use_safetensors", "variant")
_PROMPTING = (
    *("revision", "trust_remote_code", "tokenizer", "max_length", "add_bos_token", "prefix_token_id"),
    *("enable_thinking", "chat_template_args", "token", "use_auth_token", "hf_token"),
)
_BUDGETS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def split_for_vllm(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that say how to prompt a model, and those that go to vLLM."""
    ours = {name: value for name, value in given.items() if name in _PROMPTING}
    theirs = {name: value for name, value in given.items() if name not in ours}
    return ours, ({"max_model_len": ours["max_length"]} if ours.get("max_length") else {}) | theirs


def check_model_arguments(given: Mapping[str, Any], ours: Iterable[str]) -> None:
    known = {*inspect.signature(HFLM.__init__).parameters, *_LOADING, *ours} - {"self", "kwargs"}
    for name in given:
        if name in ("token", "use_auth_token", "hf_token"):
            raise SophiaError("lm-eval copies model arguments into its results file: set HF_TOKEN instead of token=")
        require_choice("model argument", name, known)
    if given.get("mixed_precision_dtype") is not None:
        raise SophiaError("the steered decode loop does not autocast: use dtype= in place of mixed_precision_dtype=")


def parse_batch_size(batch_size: int | str | None, most: int | None = None) -> int | None:
    """None means auto."""
    if batch_size is None or str(batch_size).startswith("auto"):
        return most
    if not str(batch_size).isdecimal() or not int(batch_size):
        raise SophiaError(f"batch_size is {batch_size!r}: give auto, or a whole number above 0")
    return int(batch_size)


def parse_request(arguments: Mapping[str, Any], of_task: bool = False) -> Decoding:
    """What lm-eval's generation arguments say. In a user's own, `top_p` and its kin mean sampling even when alone."""
    # lm-eval appends --gen_kwargs to the task's own, so of several names for the budget the last is the user's.
    budgets = [name for name in arguments if name in _BUDGETS]
    try:
        settings = dict(normalize_gen_kwargs({k: v for k, v in arguments.items() if k not in budgets[:-1]}, 1))
        budget, stop, samples = (settings.pop(name) for name in ("max_gen_toks", "until", "do_sample"))
        if settings.pop("num_beams", 1) != 1 or budget < 1:
            raise SophiaError("generation needs num_beams of 1 and a budget above 0: mend --gen_kwargs")
        for name in settings:
            require_choice("generation argument", name, (*_SAMPLING, "max_gen_toks", "until", "do_sample"))
        settings |= {"top_k": 0} if settings.get("top_k") == -1 else {}  # vLLM's way to turn it off
        Sampling(**settings)
    except (TypeError, ValueError) as error:
        raise SophiaError(f"a generation argument is not a number ({error}): mend --gen_kwargs") from error
    if not arguments.keys() & {"do_sample", "temperature"}:
        samples = (not of_task and bool(settings.keys() & {"top_k", "top_p", "min_p"})) or None
    if not samples:
        settings.pop("temperature", None)
    stops = tuple(str(text) for text in stop if text) if "until" in arguments else None
    return Decoding(budget if budgets else None, stops, samples, settings)


def steering_in(arguments: Mapping[str, Any]) -> Steering:
    """From model arguments. Any that the chosen recipe or baseline declares as a setting is one."""
    common = {each.name: arguments[each.name] for each in fields(Steering) if arguments.get(each.name) is not None}
    condition, recipe = str(arguments.get("condition", "sophia")), str(arguments.get("recipe", "paper"))
    if condition.isalpha():
        require_choice("condition", condition, (*CONTROLS, "all", *METHODS))
    declared = Arm.parse(recipe if condition in (*CONTROLS, "all") else condition).kind.Settings.model_fields
    own = {name: value for name, value in arguments.items() if name in declared and name not in common}
    return Steering(**common, settings={name: value for name, value in own.items() if value is not None})
