"""Starting vLLM in this process, with our worker, so that we can step it ourselves."""

import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import numpy as np
import psutil
import torch

from sophia_eval.engine.model import Served
from sophia_eval.engine.native.pages import free_memory
from sophia_eval.engine.vllm import options
from sophia_eval.errors import SophiaError, first_line, require_choice

_PASS_TOKENS = 2048  # our buffers are as long as a pass
_USABLE = 0.92  # of free memory


def start(model: Served, patched: Sequence[int], read: Sequence[int], shares_device: bool) -> Any:
    """An `LLM` whose blocks on these layers can be patched and read. It may have to leave room for an embedder."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # tables go to standard output
    import vllm

    options.check_release(vllm.__version__)
    known = {each.name for each in fields(vllm.EngineArgs)}
    for name in model.arguments:
        require_choice("argument of vLLM", name, known)
    # With -1, a context that would not fit in memory is shortened. The driver refuses a run that needs more.
    usual: dict[str, Any] = {"max_num_batched_tokens": _PASS_TOKENS, "max_model_len": -1, "language_model_only": True}
    usual |= {"gpu_memory_utilization": _memory_share(model, shares_device)}
    fixed = {name: value for name, value in options.LOCK_STEP.items() if name in known}
    # vLLM's cache of compiled graphs is keyed by `additional_config`, and not by the worker's class.
    layers = {"sophia": {"patched": list(patched), "read": list(read)}}
    try:
        with _keeping_random_states():
            return vllm.LLM(
                model.name,
                **usual | model.arguments | fixed | {"dtype": model.dtype},
                worker_cls="sophia_eval.engine.vllm.worker.SteeredWorker",
                additional_config=layers,
                skip_tokenizer_init=True,
                generation_config="vllm",
            )
    except (ValueError, RuntimeError) as error:
        raise SophiaError(f"vLLM cannot start {model.name} ({first_line(error)}): mend its arguments") from error


def _memory_share(model: Served, shares_device: bool) -> float:
    """vLLM counts from all of a device's memory, and we from what is free. An embedder gets a third of the rest."""
    device, ranks = model.device, model.arguments.get("tensor_parallel_size", 1)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        usable, total = _USABLE * free_memory(device), torch.cuda.mem_get_info(device)[1]
    else:
        usable, total = free_memory(device) / 2 / ranks, psutil.virtual_memory().total
    spare = max(usable - model.parameters * model.network.dtype.itemsize / ranks, 0)
    return float((usable - shares_device * spare / 3) / total)


def greedy_without_end() -> Any:
    """The rollout ends a response, and the worker chooses any token that is not the likeliest."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=None, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA
    )


@contextmanager
def _keeping_random_states() -> Iterator[None]:
    """vLLM seeds the whole process, whose numbers lm-eval draws its examples from."""
    python, numpy, seed = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(seed)
