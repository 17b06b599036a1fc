"""`lm_eval --model sophia`."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.utils import simple_parse_args_string

from sophia_eval import __version__, grading
from sophia_eval.bank.recipes import Unsupported
from sophia_eval.bank.shelf import Shelf, embedder_source
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import LoadOptions
from sophia_eval.engine.model import Served
from sophia_eval.errors import SophiaError
from sophia_eval.harness import registration, study
from sophia_eval.harness.arguments import check_model_arguments, parse_batch_size, split_for_vllm, steering_in
from sophia_eval.harness.launch import Launch
from sophia_eval.harness.loading import LoadingHFLM
from sophia_eval.hashing import digest
from sophia_eval.method import Signal
from sophia_eval.problems.files.columns import QUESTION_ROLES
from sophia_eval.steering.policy import Policy

_FOR_TASKS = ("questions", "task", *(f"{role}_column" for role in QUESTION_ROLES))  # they get these as metadata


class SophiaLM(LoadingHFLM):
    """lm-eval's model `sophia`. It loads and scores log-likelihoods as `hf` does, and generates with our own loop.

    Args:
        pretrained: A hub id, a folder, or a transformers model that is already loaded, which is left as it was.
        condition: One of the four conditions, or `all` for the four together, or a baseline.
        bank: A bank, or a folder of them by dataset. By default, those that ship for this model.
        transfer: Allow a bank of another dataset or prompt.
        answer_cue: The words that prompt for a forced answer, in place of those that the task's filter can read.
        questions_name: What tables call the file of `questions`.
        max_gen_toks: The budget of a response, for a task that sets none.
        engine, quantize, think_start_token, think_end_token: As in `LoadOptions`.
        embedder, compile: As in `SteeredGenerator`.
        data_dir, prefixes, traces: For our tasks.
        arguments: The fields of `Steering`, any setting of the chosen method, and otherwise as for `--model hf`, or
            under `engine=vllm` as for `--model vllm`.

    Example:
        >>> model = SophiaLM("HuggingFaceTB/SmolLM2-135M-Instruct", recipe="finish", device="cpu")
        >>> model.get_model_info()["sophia"]["recipe"]
        'finish'
    """

    def __init__(
        self,
        pretrained: Any = None,
        *,
        condition: str = "sophia",
        bank: str | Path | None = None,
        embedder: str | None = None,
        compile: bool = False,
        transfer: bool = False,
        answer_cue: str | None = None,
        questions_name: str | None = None,
        max_gen_toks: int | None = None,
        engine: str = "native",
        quantize: str | None = None,
        think_start_token: str | int | None = None,
        think_end_token: str | int | None = None,
        data_dir: str | None = None,
        prefixes: int | None = None,
        traces: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        dtype: Any = None,
        **arguments: Any,
    ) -> None:
        registration.shorten_our_errors()
        registration.wrap_evaluate()
        self.condition, self.steering = condition, steering_in(arguments | {"condition": condition})
        ours = {*_FOR_TASKS, *vars(self.steering), *self.steering.settings} - {"settings"}
        arguments = {name: value for name, value in arguments.items() if name not in ours}
        arguments, engine_args = split_for_vllm(arguments) if engine == "vllm" else (arguments, {})
        check_model_arguments(arguments, ours | set(inspect.signature(SophiaLM).parameters) - {"arguments"})
        if pretrained is None:
            raise SophiaError("no model was named: pass --model_args pretrained=MODEL")
        rows = parse_batch_size(batch_size, max_batch_size)
        shelf = Shelf(bank, pretrained if isinstance(pretrained, str) else pretrained.name_or_path)
        self._arm = self.steering.arm("sophia" if condition == "all" else condition, banked=bank is not None)
        self.shelf = shelf if self._arm.is_recipe else None
        self._check_banks(embedder)

        # The lm_eval command asks for cuda:0 unless told otherwise, on any machine.
        if device in (None, "cuda", "cuda:0"):
            device = "cuda" if torch.cuda.is_available() and not quantize else "cpu"
        if device == "cpu" and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            os.environ["ACCELERATE_USE_CPU"] = "true"
        options = LoadOptions(
            device=device,
            dtype=None if dtype in (None, "auto") else str(dtype).removeprefix("torch."),
            parallelize=bool(arguments.get("parallelize")),
            quantize=quantize,
            engine=engine,
            engine_args=engine_args,
            revision=arguments.get("revision"),
            trust_remote_code=bool(arguments.get("trust_remote_code")),
            think_start_token=think_start_token,
            think_end_token=think_end_token,
        )
        options = options.thinking_as(self.shelf.delimiters if self.shelf else None).settled()
        super().__init__(pretrained, options, may_compact=not compile, batch_size=rows or "auto", **arguments)
        self.generator = SteeredGenerator(self.loaded, embedder, rows, compile)
        for each in self.shelf.banks.values() if self.shelf else ():
            self.generator.check(each)
        # Sampling follows lm-eval's --seed, unless we are given one of our own.
        seed = torch.initial_seed() if self.steering.seed is None else self.steering.seed
        common = {"seed": seed, "cue": answer_cue, "transfer": transfer, "embedder": embedder, "name": questions_name}
        common |= {"prefixes": prefixes, "data_dir": data_dir, "traces": traces}
        self._launch = Launch(lambda: self.generator, self.steering, condition, self.shelf, common, max_gen_toks)
        self._loaded_with = {
            key: str(value) for key, value in arguments.items() if isinstance(value, str | int | float | dict)
        }

    def _check_banks(self, embedder: str | None) -> None:
        """All that can be checked before the model loads."""
        if self.shelf and not self.shelf.banks:
            raise self.shelf.missing()
        for bank in self.shelf.banks.values() if self.shelf else ():
            # In a folder of banks, one that lacks this recipe matters only if its task is run.
            with suppress(*(Unsupported,) * (self.shelf is not None and len(self.shelf.banks) > 1)):
                if Signal.FEATURE in Policy(self._arm, bank).method.reads:
                    embedder_source(bank, embedder)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> "SophiaLM":
        flags = {key: value for key, value in (additional_config or {}).items() if value is not None}
        # The command passes the number 1 when --batch_size is left out, and a string when it is given.
        if flags.get("batch_size") == 1 and registration.under_lm_eval_command():
            del flags["batch_size"]
        return cls(**flags | arg_dict)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> "SophiaLM":
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    def get_model_info(self) -> dict[str, Any]:
        banks: dict[str, dict[str, Any]] = {}
        for dataset, bank in self.shelf.banks.items() if self.shelf else ():
            banks[dataset] = {"hash": bank.hash}
            with suppress(Unsupported):
                policy = Policy(self._arm, bank)
                banks[dataset] |= policy.stored.settings | {"layers": policy.layers}
        described = {
            "version": __version__,
            "condition": self.condition,
            "recipe": self.steering.recipe,
            "transfer": self._launch.common["transfer"],
            "banks": banks,
            "model": asdict(self.loaded.id),
            "quantize": self.loaded.quantize,
            "grader": grading.VERSION,
        }
        return {
            "model_num_parameters": self.loaded.parameters,
            "model_dtype": str(self.model.dtype),
            "model_revision": self.revision,
            "model_sha": self.loaded.id.revision or "",
            "sophia": described,
        }

    def set_cache_hook(self, cache_hook: Any) -> None:
        """lm-eval keys a log-likelihood by its request alone. Give each model its own keys in the one database."""
        if cache_hook.dbdict is not None:
            scope = digest(self.loaded.profile.key, self.loaded.context, self._loaded_with, self.condition == "greedy")
            cache_hook.dbdict.encode_key = lambda key: key if "-" in key else f"{scope}:{key}"  # ours have two parts
        super().set_cache_hook(cache_hook)

    def _loglikelihood_tokens(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.loaded, Served):
            raise SophiaError("log-likelihood tasks generate nothing to steer: run them with --model vllm")
        if self.condition != "greedy":
            raise SophiaError(
                f"log-likelihood tasks generate nothing, so condition={self.condition} would change nothing: "
                "use a generative task such as sophia_aqua, or condition=greedy"
            )
        return super()._loglikelihood_tokens(*args, **kwargs)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        store = {} if self.cache_hook.dbdict is None else self.cache_hook.dbdict
        return list(self._launch.respond(requests, store, None if disable_tqdm or self.rank else "generate"))

    def around_evaluate(self, original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """`registration` has lm-eval's `evaluate` call this in its own place."""
        return study.evaluate(original, self._launch, arguments)
