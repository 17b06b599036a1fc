"""Starting vLLM in this process, with our worker, so that we can step it ourselves."""

import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import numpy as np
import torch

from sophia_eval.engine.model import Served
from sophia_eval.engine.vllm import options
from sophia_eval.errors import SophiaError, first_line, require_choice

_PASS_TOKENS = 2048  # our buffers are as long as a pass


def start(model: Served, patched: Sequence[int], read: Sequence[int]) -> Any:
    """An `LLM` whose blocks on these layers can be patched and read."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # tables go to standard output
    import vllm

    options.check_release(vllm.__version__)
    known = {each.name for each in fields(vllm.EngineArgs)}
    for name in model.arguments:
        require_choice("argument of vLLM", name, known)
    fixed = {name: value for name, value in options.LOCK_STEP.items() if name in known}
    # vLLM's cache of compiled graphs is keyed by `additional_config`, and not by the worker's class.
    layers = {"sophia": {"patched": list(patched), "read": list(read)}}
    try:
        with _keeping_random_states():
            return vllm.LLM(
                model.name,
                **{"max_num_batched_tokens": _PASS_TOKENS, "dtype": model.dtype} | model.arguments | fixed,
                worker_cls="sophia_eval.engine.vllm.worker.SteeredWorker",
                additional_config=layers,
                skip_tokenizer_init=True,
                generation_config="vllm",
            )
    except (ValueError, RuntimeError) as error:
        raise SophiaError(f"vLLM cannot start {model.name} ({first_line(error)}): mend its arguments") from error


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
