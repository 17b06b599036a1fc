"""The steered generator, usable without lm-eval."""

import platform
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, overload

import torch

from sophia_eval.bank.presets import parse_layers, preset, probe_layer
from sophia_eval.bank.recipes import find_recipe
from sophia_eval.bank.shelf import Shelf, check_delimiters, check_prompt, check_shape, check_weights, embedder_source
from sophia_eval.bank.store import Bank, Prefix
from sophia_eval.engine import decode
from sophia_eval.engine.backend import Backend
from sophia_eval.engine.load import LoadOptions, load, read_tokenizer
from sophia_eval.engine.model import Model, Served
from sophia_eval.engine.native.backend import NativeBackend
from sophia_eval.engine.progress import Progress
from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.engine.vllm.backend import VllmBackend
from sophia_eval.errors import SophiaError
from sophia_eval.problems.benchmark import Prompt, find_benchmark
from sophia_eval.problems.identity import question_hash
from sophia_eval.reasoning.generation import Generation
from sophia_eval.steering.arms import Arm, Sampling
from sophia_eval.steering.conditions import GATED, REPETITION_PENALTY, parse_condition
from sophia_eval.steering.controller import Policy
from sophia_eval.steering.request import Request, Result
from sophia_eval.store.identity import ModelId

_SEED = 42  # without a bank; `build` has the same default


@dataclass(frozen=True)
class Steering:
    """How to use a bank. What is None comes from the bank.

    Args:
        recipe: `paper`, `finish`, `conclude`, `seal`, `global`, `goto`, `gguf`, or your own as `module:Class`.
        alpha: The strength of Eq. 9.
        layers: Those to patch, among the bank's, as `18-35`, `20` or `3+7-9`.
        seed: Of the random control, and of the `sampling` baseline.
        target: The state that `goto` aims for.
        min_dwell: Steps in one state before the paper's gate fires.

    Example:
        >>> gentle = Steering("finish", alpha=0.0125, layers="20-29")
    """

    recipe: str = "paper"
    alpha: float | None = None
    layers: str | int | None = None
    seed: int | None = None
    target: int | None = None
    min_dwell: int = 2

    def __post_init__(self) -> None:
        find_recipe(self.recipe)
        if self.seed is not None and type(self.seed) is not int:
            raise SophiaError(f"seed is {self.seed!r}: give a whole number")

    @property
    def layer_numbers(self) -> tuple[int, ...] | None:
        return None if self.layers is None else parse_layers(self.layers)

    def arm(
        self, condition: str, bank: Bank | None, sampling: Sampling | None = None, recommended: Sampling | None = None
    ) -> Arm:
        """One of the four conditions, or a baseline, with every default filled in. `recommended` is the model's."""
        name, (condition, setting) = condition, parse_condition(condition)
        sampling = sampling or Sampling()
        if condition == "penalty":
            sampling = replace(sampling, repetition_penalty=REPETITION_PENALTY)
        elif condition == "sampling":
            seed = (bank.seed if bank else _SEED) if self.seed is None else self.seed
            sampling = replace(recommended or Sampling(temperature=1.0), seed=seed)
        if bank is None and condition in GATED:
            raise SophiaError(f"the condition {condition} needs a bank: build one with `sophia-eval build`")
        if bank is None or condition not in (*GATED, "greedy"):
            return Arm(condition, sampling=sampling, label="" if setting is None else name, setting=setting)
        layers = self.layer_numbers
        arm = Arm(condition, self.recipe, self.alpha, layers, self.seed, self.target, self.min_dwell, sampling)
        policy = Policy(arm, bank)
        return replace(arm, alpha=policy.alpha, layers=policy.layers, seed=policy.seed)


def recommended_sampling(name: str, generation_config: Any) -> Sampling:
    """The generation config's settings, else the model card's where a preset has them, else transformers' defaults."""
    names = ("temperature", "top_k", "top_p", "min_p")
    settings = {name: value for name in names if (value := getattr(generation_config, name)) is not None}
    return Sampling(**{"temperature": 1.0, "top_k": 50, **preset(name).sampling, **settings})


def environment(model: Model) -> dict[str, Any]:
    """What ran a model. It is recorded with results, and decides none."""
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    versions = {name: version(name) for name in ("sophia-eval", "transformers", "torch")}
    return {
        "versions": versions | ({"vllm": import_module("vllm").__version__} if isinstance(model, Served) else {}),
        "hardware": torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else processor,
    }


def _wrapped(network: Any, tokenizer: Any) -> Model:
    if not isinstance(network, torch.nn.Module):
        raise SophiaError("the model is not loaded: pass a transformers model, or use SteeredGenerator.from_pretrained")
    name = str(network.name_or_path)
    if tokenizer is None and not name:
        raise SophiaError("this model does not say where its tokenizer is: pass tokenizer=")
    return Model(network, Tokenizer(read_tokenizer(name) if tokenizer is None else tokenizer).checked(), name)


def _question_in(prompt: Prompt) -> str:
    """Of chat messages, the user's last."""
    if isinstance(prompt, str):
        return prompt
    sound = all(isinstance(each, Mapping) and isinstance(each.get("content"), str) for each in prompt)
    if not (asked := [each["content"] for each in prompt if sound and each.get("role") == "user"]):
        raise SophiaError("a chat needs messages with a role and a text as content, and one from the user")
    return asked[-1]


class SteeredGenerator:
    """A target model, and the embedders that its banks need, each loaded once.

    Args:
        model: A transformers model that is already loaded, which is left as it was. `from_pretrained` loads one.
        tokenizer: That model's. By default, the one that is stored with it.
        embedder: A local copy of the bank's embedder, or one that is loaded. By default the bank names it.
        batch_size: The most questions decoded together. By default, as many as pay.
        compile: Run the decode step through `torch.compile`.

    Example:
        >>> generator = SteeredGenerator.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> [made] = generator.generate(["What is 7 times 12?"], "starter", steering=Steering("finish"), max_tokens=8)
        >>> made.tokens, made.truncated
        (8, True)
    """

    def __init__(
        self,
        model: Any,
        embedder: str | Model | None = None,
        batch_size: int | None = None,
        compile: bool = False,
        tokenizer: Any = None,
    ) -> None:
        if not isinstance(model, Model):
            model = _wrapped(model, tokenizer)
        self.model: Model = model
        self.backend: Backend = (
            VllmBackend(model, batch_size) if isinstance(model, Served) else NativeBackend(model, batch_size, compile)
        )
        self.recommended = recommended_sampling(model.name, model.network.generation_config)
        self._embedder = embedder
        self._embedders: dict[ModelId | None, NativeBackend] = {}

    @classmethod
    def from_pretrained(
        cls, name: str, options: LoadOptions | None = None, embedder: str | None = None, batch_size: int | None = None
    ) -> "SteeredGenerator":
        """Load a hub model or a folder."""
        return cls(load(name, options), embedder, batch_size)

    @overload
    def generate(self, questions: Prompt, *arguments: Any, **options: Any) -> Generation: ...

    @overload
    def generate(self, questions: Sequence[Prompt], *arguments: Any, **options: Any) -> list[Generation]: ...

    def generate(
        self,
        questions: Prompt | Sequence[Prompt],
        dataset: str | None = None,
        bank: Bank | str | Path | None = None,
        condition: str = "sophia",
        steering: Steering | None = None,
        max_tokens: int = 1024,
        sampling: Sampling | None = None,
        transfer: bool = False,
    ) -> Generation | list[Generation]:
        """Answer one question or one chat, or a list of them.

        Args:
            questions: A string, or chat messages, or a list of either.
            dataset: The benchmark whose instruction follows each string. With None, a prompt is used as it stands.
            bank: By default, a steered condition uses the one that ships.
            sampling: By default, greedy. A question that is in the list twice gets two samples.
            transfer: Allow a bank that was built on another dataset or prompt than `dataset`'s.
        """
        alone = isinstance(questions, str) or (len(questions) > 0 and isinstance(questions[0], Mapping))
        prompts: list[Any] = [questions] if alone else list(questions)
        benchmark = find_benchmark(dataset) if dataset else None
        if not isinstance(bank, Bank) and (bank is not None or condition in GATED):
            shelf = Shelf(bank, self.model.name)
            bank = shelf.find(benchmark, transfer) if benchmark else shelf.only()
        if bank and benchmark and not transfer:
            check_prompt(bank, self.model.tokenizer.prompt_hash(benchmark))
        arms = ((steering or Steering()).arm(condition, bank, sampling, self.recommended),)
        requests, turns = [], Counter[str]()
        for prompt in prompts:
            request = self.request(dataset, prompt, max_tokens, arms, bank)
            requests.append(request.again(turns[request.sample]) if arms[0].sampling.temperature else request)
            turns[request.sample] += 1
        made = [result.generation for result in sorted(self.stream(requests), key=lambda result: result.request)]
        return made[0] if alone else made

    def request(
        self, dataset: str | None, question: Prompt, max_tokens: int, arms: tuple[Arm, ...], bank: Bank | None
    ) -> Request:
        benchmark = find_benchmark(dataset) if dataset and isinstance(question, str) else None
        text = _question_in(question)
        tokens = self.model.tokenizer.chat(benchmark.prompt(text) if benchmark else question)
        return Request(tokens, max_tokens, arms, bank, text, question_hash(text), benchmark.stop if benchmark else ())

    def replay(self, bank: Bank, prefix: Prefix, arms: tuple[Arm, ...], fires: bool = True) -> Request:
        """A request for the one step that follows a held-out prefix, whose question has been looked up."""
        assert prefix.question is not None
        budget = len(prefix.tokens) + bank.rules.longest_step
        request = self.request(bank.dataset, prefix.question, budget, arms, bank.blind_to(prefix.question_hash))
        return replace(
            request,
            sample=prefix.question_hash,
            stop=(),
            prefix=list(prefix.tokens),
            fires=fires,
            state=prefix.state,
            readings=prefix.readings,
            one_step=True,
        )

    def stream(self, requests: Sequence[Request], label: str | None = None) -> Iterator[Result]:
        """The result of every arm of every request, in the order in which they end. `label` names a progress bar."""
        for bank in {request.bank for request in requests if request.bank}:
            self.check(bank)
        for bank in {request.bank for request in requests if request.bank and any(arm.recipe for arm in request.arms)}:
            self.backend.expect(bank.layers, [probe_layer(bank.layers)])
        limits = [each.limit(self.model.context) for each in requests]
        budgets = [limit - len(each.prefix) for limit, each in zip(limits, requests, strict=True) for _ in each.arms]
        given = sum(len(each.prompt) + len(each.prefix) for each in requests)  # reading them takes time too
        with Progress(label, budgets, given=given) as progress:
            for result in decode.generate(self.backend, self.embedder, requests, progress.advance):
                progress.end(limits[result.request] - result.generation.tokens)
                yield result

    def check(self, bank: Bank) -> None:
        """Refuse a bank of another model."""
        config = self.model.config
        if bank.portable:
            check_shape(bank, config.num_hidden_layers, config.hidden_size)
        else:
            check_weights("model", bank.target, self.model.id)
        check_delimiters(bank, self.model.tokenizer.delimiters)

    def embedder(self, bank: Bank) -> NativeBackend:
        if bank.embedder not in self._embedders:
            model = self._embedder
            if not isinstance(model, Model):
                source = embedder_source(bank, model)
                revision = bank.embedder.revision if bank.embedder and not model else None
                # A bank names this model, so it gets no remote code and no pickled weights.
                model = load(
                    source, LoadOptions(str(self.model.device), self.model.dtype, revision), False, use_safetensors=True
                )
            check_weights("embedder", bank.embedder, model.id)
            self._embedders[bank.embedder] = NativeBackend(model)
        return self._embedders[bank.embedder]
