"""`lm_eval --model sophia`."""

import inspect
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.utils import simple_parse_args_string

from sophia_eval import __version__, grading
from sophia_eval.bank import hit_rate
from sophia_eval.bank.prefixes import fires_at_all_prefixes
from sophia_eval.bank.recipes import Signal, Unsupported, find_recipe
from sophia_eval.bank.shelf import Shelf, check_prompt, check_unseen, embedder_source
from sophia_eval.bank.store import Bank, Prefix
from sophia_eval.bank.user_code import code_version
from sophia_eval.engine.generator import SteeredGenerator, Steering
from sophia_eval.engine.load import LoadOptions
from sophia_eval.engine.model import Served
from sophia_eval.errors import SophiaError
from sophia_eval.harness import registration
from sophia_eval.harness.arguments import check_model_arguments, parse_batch_size, parse_request, split_for_vllm
from sophia_eval.harness.benchmark import bare_question
from sophia_eval.harness.loading import LoadingHFLM
from sophia_eval.harness.response import Response
from sophia_eval.harness.tasks import PREFIX_ARGUMENT, AnswerTask, HitRateTask, OurInstance
from sophia_eval.hashing import digest
from sophia_eval.problems.benchmark import TASK_PREFIX, default_budget, find_benchmark
from sophia_eval.problems.identity import question_hash
from sophia_eval.problems.questions import QUESTION_ROLES
from sophia_eval.steering.arms import Arm, Sampling
from sophia_eval.steering.conditions import CONDITIONS, GATED, parse_condition
from sophia_eval.steering.controller import Policy
from sophia_eval.steering.request import Request

_COLUMNS = tuple(f"{role}_column" for role in QUESTION_ROLES)  # for the tasks


class SophiaLM(LoadingHFLM):
    """HFLM's loading and log-likelihoods, with our own decode loop.

    Args:
        pretrained: A hub id, a folder, or a transformers model that is already loaded, which is left as it was.
        condition: One of the four conditions, or `all` for the four together, or a baseline.
        bank: A bank, or a folder of them by dataset. By default, those that ship for this model.
        recipe, alpha, layers, seed, target, min_dwell: As in `Steering`.
        transfer: Allow a bank of another dataset or prompt.
        engine, quantize, think_start_token, think_end_token: As in `LoadOptions`.
        embedder, compile: As in `SteeredGenerator`.
        data_dir, questions, prefixes, traces: For the tasks, which get them as metadata.
        arguments: As for `--model hf`, or under `engine=vllm` as for `--model vllm`.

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
        recipe: str = "paper",
        bank: str | Path | None = None,
        alpha: float | None = None,
        layers: str | int | None = None,
        seed: int | None = None,
        target: int | None = None,
        min_dwell: int = 2,
        embedder: str | None = None,
        compile: bool = False,
        transfer: bool = False,
        engine: str = "native",
        quantize: str | None = None,
        think_start_token: str | int | None = None,
        think_end_token: str | int | None = None,
        data_dir: str | None = None,
        questions: str | None = None,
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
        arguments = {name: value for name, value in arguments.items() if name not in _COLUMNS}
        arguments, engine_args = split_for_vllm(arguments) if engine == "vllm" else (arguments, {})
        check_model_arguments(arguments, {*_COLUMNS} | set(inspect.signature(SophiaLM).parameters) - {"arguments"})
        if pretrained is None:
            raise SophiaError("no model was named: pass --model_args pretrained=MODEL")
        self.conditions = CONDITIONS if condition == "all" else (condition,)
        condition = self.conditions[-1]
        parse_condition(condition)
        rows = parse_batch_size(batch_size, max_batch_size)
        self.condition = condition
        self.steering = Steering(recipe, alpha, layers, seed, target, min_dwell)
        self.shelf = Shelf(bank, pretrained if isinstance(pretrained, str) else pretrained.name_or_path)
        self._gated = condition in GATED or (condition == "greedy" and bank is not None)
        self.tasks: dict[str, Any] = {}  # those being evaluated, by name
        self._transfer = transfer
        self._sources = data_dir, traces
        self._prefixes: dict[Bank, dict[str, Prefix]] = {}
        self._check_banks(embedder)

        # The lm_eval command asks for cuda:0 unless told otherwise, on any machine.
        if device in (None, "cuda", "cuda:0"):
            device = "cuda" if torch.cuda.is_available() and not quantize else "cpu"
        if device == "cpu" and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            os.environ["ACCELERATE_USE_CPU"] = "true"
        options = LoadOptions(
            device=device,
            dtype=dtype and str(dtype).removeprefix("torch."),
            parallelize=bool(arguments.get("parallelize")),
            quantize=quantize,
            engine=engine,
            engine_args=engine_args,
            revision=arguments.get("revision"),
            trust_remote_code=bool(arguments.get("trust_remote_code")),
            think_start_token=think_start_token,
            think_end_token=think_end_token,
        )
        options = options.thinking_as(self.shelf.delimiters if self._gated else None).settled()
        super().__init__(pretrained, options, may_compact=not compile, batch_size=rows or "auto", **arguments)
        self.generator = SteeredGenerator(self.loaded, embedder, rows, compile)
        for each in self.shelf.banks.values() if self._gated else ():
            self.generator.check(each)
        self._sampling = replace(self.generator.recommended, seed=torch.initial_seed() if seed is None else seed)
        self._loaded_with = {
            key: str(value) for key, value in arguments.items() if isinstance(value, str | int | float | dict)
        }

    def _check_banks(self, embedder: str | None) -> None:
        """All that can be checked before the model loads."""
        if self._gated and not self.shelf.banks:
            raise self.shelf.missing("DATASET")
        for bank in self.shelf.banks.values() if self._gated else ():
            # In a folder of banks, one that lacks this recipe matters only if its task is run.
            with suppress(*(() if len(self.shelf.banks) == 1 else (Unsupported,))):
                if Signal.FEATURE in Policy(self.steering.arm(self.condition, bank), bank).recipe.reads:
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
        return {
            "model_num_parameters": self.loaded.parameters,
            "model_dtype": str(self.model.dtype),
            "model_revision": self.revision,
            "model_sha": self.loaded.id.revision or "",
            "sophia": self._description() | {"grader": grading.VERSION},
        }

    def _description(self) -> dict[str, Any]:
        """All that decides a response, besides its request."""
        banks: dict[str, dict[str, Any]] = {}
        for dataset, bank in self.shelf.banks.items():
            banks[dataset] = {"hash": bank.hash}
            with suppress(Unsupported):
                if (arm := self.steering.arm(self.condition, bank if self._gated else None)).recipe:
                    banks[dataset] |= {"alpha": arm.alpha, "layers": arm.layers, "seed": arm.seed}
        model, delimiters = self.loaded, self.loaded.tokenizer.delimiters
        return {
            "version": __version__,
            "condition": "all" if len(self.conditions) > 1 else self.condition,
            "transfer": self._transfer,
            "recipe": self.steering.recipe,
            "recipe_source": code_version(find_recipe(self.steering.recipe)),
            "target": self.steering.target,
            "min_dwell": self.steering.min_dwell,
            "banks": banks,
            "model": asdict(model.id),
            "dtype": str(self.model.dtype),
            "quantize": model.quantize,
            "stopping": model.stopping,
            "sampling_seed": self._sampling.seed,
            "delimiters": delimiters and asdict(delimiters),
            "prompt": digest(model.tokenizer.prompt_hash(find_benchmark("gsm8k")), self._loaded_with),
        }

    def set_cache_hook(self, cache_hook: Any) -> None:
        """lm-eval keys its cache on the request alone. Give each configuration its own keys in the one database."""
        if cache_hook.dbdict is not None:
            scope = digest(self._description(), asdict(self._sampling))
            cache_hook.dbdict.encode_key = lambda key: f"{scope}:{key}"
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
        turns: Counter[int] = Counter()
        ours = []
        for instance in requests:  # `repeats` sends one instance several times, and each needs its own draws
            ours.append(self._request(instance).again(turns[id(instance)]))
            turns[id(instance)] += 1
        arrived: list[dict[str, Response]] = [{} for _ in requests]
        responses: dict[int, str] = {}
        for result in self.generator.stream(ours, None if disable_tqdm or self.rank else "generate"):
            instance, made, own = requests[result.request], result.generation, arrived[result.request]
            # Our tasks get the whole text. Others' graders know nothing of thinking, so they get only what follows it.
            text = made.text if isinstance(instance, OurInstance) else made.answer or ""
            own[self.conditions[result.arm]] = Response.of(text, made)
            if len(own) == len(self.conditions):
                responses[result.request] = response = Response.of(own[self.condition], own[self.condition].generation)
                response.others = own if len(own) > 1 else None
                self.cache_hook.add_partial("generate_until", instance.args, response)
        return [responses[index] for index in range(len(requests))]

    def bank_for(self, task: str, doc: Mapping[str, Any]) -> Bank | None:
        """None if no condition needs one."""
        if isinstance(self.tasks.get(task), HitRateTask):
            return self.shelf[doc["dataset"]]
        if not self._gated:
            return None
        if isinstance(self.tasks.get(task), AnswerTask):
            return self.shelf.find(find_benchmark(doc["dataset"]), self._transfer)
        return self.shelf.for_task(task, self._transfer)

    def title(self, task: str, doc: Mapping[str, Any]) -> str:
        """What was run, for lm-eval's table."""
        conditions = "all conditions" if len(self.conditions) > 1 else self.condition
        bank = self.bank_for(task, doc)
        if not (bank and (arm := self.steering.arm(self.condition, bank)).recipe):
            return conditions
        several = isinstance(self.tasks[task], HitRateTask) and len(self.shelf.banks) > 1 and not self.steering.alpha
        alpha = "each bank's alpha" if several else f"alpha {arm.alpha}"
        return f"{arm.recipe}, {conditions}, {alpha}" + f", bank of {bank.dataset}" * self._transfer

    def generation_settings(
        self, context: str, arguments: Mapping[str, Any], ours: bool
    ) -> tuple[int, tuple[str, ...], Sampling]:
        """The budget, stop strings and sampling of a request."""
        budget, stop, settings = parse_request({name: arguments[name] for name in arguments if name != PREFIX_ARGUMENT})
        tokenizer = self.loaded.tokenizer
        if budget is None:
            budget = default_budget(
                bool(tokenizer.delimiters or (not ours and tokenizer.opened_by(self.tok_encode(context))))
            )
        sampled = replace(self._sampling, **settings) if settings else Sampling()
        greedy = Sampling(repetition_penalty=sampled.repetition_penalty)
        return budget, stop or (), sampled if sampled.temperature else greedy

    def _request(self, instance: Instance) -> Request:
        (context, arguments), doc, name = instance.args[:2], instance.doc, instance.task_name or ""
        ours, prefix = isinstance(instance, OurInstance), arguments.get(PREFIX_ARGUMENT)
        if ours:
            self.tasks.setdefault(name, instance.task)
        bank = self.bank_for(name, doc)
        max_tokens, stop, sampling = self.generation_settings(context, arguments, ours)
        # Sampling follows lm-eval's --seed, unless we are given one of our own.
        steering = replace(self.steering, seed=self._sampling.seed) if self.condition == "sampling" else self.steering
        arms = tuple(steering.arm(each, bank, sampling, self.generator.recommended) for each in self.conditions)
        if ours:
            if instance.system_instruction:
                raise SophiaError("the sophia tasks have one fixed prompt: leave out --system_instruction")
            if bank and (prefix or not self._transfer):
                check_prompt(bank, self.loaded.tokenizer.prompt_hash(find_benchmark(doc["dataset"])))
            if bank and prefix:
                return self._replay(bank, prefix, arms)
            request, known_as = self.generator.request(doc["dataset"], doc["question"], max_tokens, arms, bank), []
        else:
            text = str(self.tasks[name].doc_to_text(doc)) if name in self.tasks else context
            question = next((doc[key] for key in ("question", "problem") if isinstance(doc.get(key), str)), context)
            if bank and bank.dataset == TASK_PREFIX + name:  # as `collect` and `run` ask it
                question = text
            request = Request(self.tok_encode(context), max_tokens, arms, bank, question, question_hash(question))
            known_as = [bare_question(doc, text)]
        if bank:
            check_unseen(bank, [request.question, *known_as])
        return replace(request, stop=stop)

    def _replay(self, bank: Bank, prefix: str, arms: tuple[Arm, ...]) -> Request:
        if self.condition not in CONDITIONS:
            raise SophiaError(f"the hit rate is defined for {', '.join(CONDITIONS)}: choose one of those")
        recipe = find_recipe(self.steering.recipe)(bank, self.steering.target, self.steering.min_dwell)
        if bank not in self._prefixes:
            found = hit_rate.replayable(recipe, None, *self._sources, self.loaded.tokenizer.encode)
            self._prefixes[bank] = {each.id: each for each in found}
        return self.generator.replay(bank, self._prefixes[bank][prefix], arms, fires_at_all_prefixes(recipe))
