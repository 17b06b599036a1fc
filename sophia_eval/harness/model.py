"""`lm_eval --model sophia`."""

import inspect
import os
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import simple_parse_args_string
from tqdm import tqdm

from sophia_eval import __version__, storage
from sophia_eval.bank.recipes import Unsupported
from sophia_eval.bank.shelf import Shelf, check_prompt, check_unseen, check_weights, embedder_source
from sophia_eval.bank.store import Bank
from sophia_eval.engine.baselines import recommended_sampling
from sophia_eval.engine.generator import GATED, SteeredGenerator, Steering
from sophia_eval.engine.load import Model, Tokenizer, default_dtype, loading
from sophia_eval.engine.request import Arm, Request, Result, replay_request
from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.harness import registration
from sophia_eval.harness.arguments import check_model_arguments, parse_batch_size, parse_generation
from sophia_eval.harness.response import Response
from sophia_eval.harness.tasks import PREFIX_ARGUMENT, OurInstance
from sophia_eval.problems import budget, question_hash
from sophia_eval.records import BASELINES, CONDITIONS, GENERATION, Generation
from sophia_eval.steps import StepRules, closes_thinking


class SophiaLM(HFLM):
    """HFLM's loading and log-likelihoods, with our own decode loop."""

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
        data_dir: str | None = None,  # these three are for the tasks, which get them as metadata
        questions: str | None = None,
        prefixes: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        dtype: Any = None,
        **arguments: Any,
    ) -> None:
        registration.shorten_our_errors()
        check_model_arguments(arguments, set(inspect.signature(SophiaLM).parameters) - {"arguments"})
        arguments.setdefault("think_end_token", "</think>")  # HFLM demands one with enable_thinking; we never read it
        if pretrained is None:
            raise SophiaError("no model was named: pass --model_args pretrained=MODEL")
        require_choice("condition", condition, CONDITIONS + BASELINES)
        rows = parse_batch_size(batch_size, max_batch_size)
        name = pretrained if isinstance(pretrained, str) else pretrained.name_or_path
        self.condition = condition
        self.steering = Steering(recipe, alpha, layers, seed, target, min_dwell)
        self.companions: tuple[str, ...] = ()  # conditions to decode alongside, for the journal
        self._journal: Path | None = None  # keeps each response as it ends
        self._shelf = Shelf(bank, name)
        self._gated = condition in GATED or (condition == "greedy" and bank is not None)
        if self._gated and not self._shelf.banks:
            raise self._shelf.missing("DATASET")
        for each in self._shelf.banks.values() if self._gated else ():
            # In a folder of banks, one that lacks this recipe matters only if its task is run.
            with suppress(*(() if len(self._shelf.banks) == 1 else (Unsupported,))):
                if self.steering.policy(each, condition).recipe.reads_states:
                    embedder_source(each, embedder)

        # The lm_eval command asks for cuda:0 unless told otherwise, on any machine.
        if device in (None, "cuda", "cuda:0"):
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cpu" and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            os.environ["ACCELERATE_USE_CPU"] = "true"
        with loading(name):
            super().__init__(
                pretrained, device=device, dtype=dtype or default_dtype(device), batch_size=rows or "auto", **arguments
            )
        if self.backend != "causal":
            raise SophiaError(f"{name} is an encoder-decoder model: use a decoder-only one")
        if hasattr(self, "accelerator"):  # HFLM splits work only between several GPUs of one machine
            self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes
        model = Model(self.model, Tokenizer(self.tokenizer, self.chat_template_args), name, str(self.revision))
        model.context = min(model.context, self._max_length or model.context)
        for each in self._shelf.banks.values() if self._gated else ():
            check_weights("model", each.target, model.id)
        self.generator = SteeredGenerator(model, embedder, rows, compile)
        self._sampling = recommended_sampling(model, torch.initial_seed() if seed is None else seed)
        self._loaded_with = {
            key: str(value) for key, value in arguments.items() if isinstance(value, str | int | float | dict)
        }

    def configure(self, shelf: Shelf, steering: Steering, journal: Path) -> None:
        """Serve another run with the weights that are already loaded."""
        self._shelf, self.steering, self._journal, self._gated = shelf, steering, journal, True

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
        model = self.generator.model
        return {
            "model_num_parameters": self.model.num_parameters(),
            "model_dtype": str(self.model.dtype),
            "model_revision": self.revision,
            "model_sha": model.id.revision or "",
            "sophia": self._description(self.condition),
        }

    def _description(self, condition: str) -> dict[str, Any]:
        """All that decides a response, besides its request."""
        banks: dict[str, dict[str, Any]] = {dataset: {"hash": bank.hash} for dataset, bank in self._shelf.banks.items()}
        for dataset, bank in self._shelf.banks.items() if self._gated else ():
            with suppress(Unsupported):
                policy = self.steering.policy(bank, condition)
                banks[dataset] |= {"alpha": policy.alpha, "layers": policy.layers, "seed": policy.seed}
        model = self.generator.model
        return {
            "version": __version__,
            "condition": condition,
            "recipe": self.steering.recipe,
            "target": self.steering.target,
            "min_dwell": self.steering.min_dwell,
            "banks": banks,
            "model": asdict(model.id),
            "dtype": str(self.model.dtype),
            "prompt": storage.digest(model.tokenizer.prompt_hash("gsm8k"), self._loaded_with),
        }

    def set_cache_hook(self, cache_hook: Any) -> None:
        """lm-eval keys its cache on the request alone. Give each configuration its own keys in the one database."""
        if cache_hook.dbdict is not None:
            scope = storage.digest(self._description(self.condition), self._sampling.seed)
            cache_hook.dbdict.encode_key = lambda key: f"{scope}:{key}"
        super().set_cache_hook(cache_hook)

    def _loglikelihood_tokens(self, *args: Any, **kwargs: Any) -> Any:
        if self.condition != "greedy":
            raise SophiaError(
                f"log-likelihood tasks generate nothing, so condition={self.condition} would change nothing: "
                "use a generative task such as sophia_aqua, or condition=greedy"
            )
        return super()._loglikelihood_tokens(*args, **kwargs)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        conditions = list(dict.fromkeys([self.condition, *self.companions]))
        scopes = {condition: storage.digest(self._description(condition)) for condition in conditions}
        responses: dict[int, Response] = {}
        jobs: list[tuple[int, list[str], Request]] = []
        arms: dict[object, Arm] = {}
        turns: Counter[int] = Counter()

        def entry(index: int, condition: str) -> Path | None:
            instance = requests[index]
            key = storage.digest(scopes[condition], instance.task_name, instance.args)
            return self._journal / f"{key}.json" if self._journal else None

        for index, instance in enumerate(requests):
            todo = [each for each in conditions if not ((path := entry(index, each)) and path.exists())]
            if self.condition not in todo and (path := entry(index, self.condition)):
                responses[index] = _response(instance, storage.read_json(path, GENERATION))
            if todo:
                jobs.append((index, todo, self._request(instance, todo, arms, turns[id(instance)])))
            turns[id(instance)] += 1  # `repeats` sends one instance several times, and each needs its own draws

        total = sum(len(todo) for _, todo, _ in jobs)
        with tqdm(
            total=total, desc="generate", unit="response", disable=disable_tqdm or self.rank != 0 or not total
        ) as progress:

            def keep(result: Result) -> None:
                index, todo, _ = jobs[result.request]
                if path := entry(index, todo[result.arm]):
                    storage.write_json(path, asdict(result.generation))
                if todo[result.arm] == self.condition:
                    responses[index] = _response(requests[index], result.generation)
                    self.cache_hook.add_partial("generate_until", requests[index].args, responses[index])
                progress.update()

            self.generator.run([request for _, _, request in jobs], keep)
        return [responses[index] for index in range(len(requests))]

    def _request(self, instance: Instance, conditions: list[str], known: dict[object, Arm], turn: int) -> Request:
        context, arguments = instance.args[0], dict(instance.args[1])
        prefix = arguments.pop(PREFIX_ARGUMENT, None)
        doc, model, ours = instance.doc, self.generator.model, isinstance(instance, OurInstance)
        bank: Bank | None = None
        if self._gated or prefix:
            bank = self._shelf[doc["dataset"]] if ours else self._shelf.for_task(instance.task_name or "")
        # lm-eval's usual 256 tokens would cut off all thinking.
        thinks = closes_thinking(str(self.tokenizer.chat_template))
        max_tokens, stop, sampling = parse_generation(
            arguments, budget("gsm8k") if thinks else self.max_gen_toks, self._sampling
        )
        keys = [(condition, bank and bank.hash, sampling) for condition in conditions]
        for key in keys:
            if key not in known:
                known[key] = self.generator.arm(key[0], bank, self.steering, sampling)
        arms = tuple(known[key] for key in keys)

        if not ours:
            question = next((doc[key] for key in ("question", "problem") if isinstance(doc.get(key), str)), context)
            rules = bank.rules if bank else StepRules()
            request = Request(
                self.tok_encode(context), max_tokens, arms, question, question_hash(question), rules=rules
            )
        else:
            if instance.system_instruction:
                raise SophiaError("the sophia tasks have one fixed prompt: leave out --system_instruction")
            if bank:
                check_prompt(bank, model.tokenizer.prompt_hash(bank.dataset))
            if bank and prefix:
                stored = next(
                    each for each in self.steering.policy(bank, "greedy").recipe.prefixes if each.id == prefix
                )
                if any(arm.policy is None or arm.stop_at_gate for arm in arms):
                    raise SophiaError(f"the hit rate is defined for {', '.join(CONDITIONS)}: choose one of those")
                return replace(replay_request(model.tokenizer, bank, stored, doc["question"]), arms=arms)
            request = self.generator.request(doc["dataset"], doc["question"], max_tokens, arms, bank)
        if bank:
            check_unseen(bank, [request.sample])
        return replace(request, stop=stop, sample=f"{request.sample}/{turn}" if turn else request.sample)


def _response(instance: Instance, generation: Generation) -> Response:
    """Our tasks get the whole text. Others' graders know nothing of thinking, so they get only what follows it."""
    return Response.of(generation.text if isinstance(instance, OurInstance) else generation.answer or "", generation)
