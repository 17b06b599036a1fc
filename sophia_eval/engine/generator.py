"""The steered generator, usable without lm-eval."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sophia_eval.bank.presets import parse_layers, preset
from sophia_eval.bank.recipes import find_recipe
from sophia_eval.bank.shelf import Shelf, check_delimiters, check_prompt, check_weights, embedder_source
from sophia_eval.bank.store import Bank, Prefix
from sophia_eval.engine.backend import Backend
from sophia_eval.engine.load import LoadOptions, load
from sophia_eval.engine.model import Model
from sophia_eval.engine.native.decode import NativeBackend
from sophia_eval.engine.progress import Progress
from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.identity import question_hash
from sophia_eval.reasoning.generation import Generation
from sophia_eval.steering.arms import Arm, Sampling
from sophia_eval.steering.conditions import BASELINES, CONDITIONS, GATED, REPETITION_PENALTY
from sophia_eval.steering.controller import Policy
from sophia_eval.steering.request import Request, Result
from sophia_eval.store.identity import ModelId

_SEED = 42  # without a bank; `build` has the same default


@dataclass(frozen=True)
class Steering:
    """How to use a bank. What is None comes from the bank.

    Args:
        recipe: `paper`, `finish`, `global`, `goto`, or your own as `module:Class`.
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

    def arm(
        self, condition: str, bank: Bank | None, sampling: Sampling | None = None, recommended: Sampling | None = None
    ) -> Arm:
        """One of the four conditions, or a baseline, with every default filled in. `recommended` is the model's."""
        require_choice("condition", condition, CONDITIONS + BASELINES)
        sampling = sampling or Sampling()
        if condition == "penalty":
            sampling = replace(sampling, repetition_penalty=REPETITION_PENALTY)
        elif condition == "sampling":
            seed = (bank.seed if bank else _SEED) if self.seed is None else self.seed
            sampling = replace(recommended or Sampling(temperature=1.0), seed=seed)
        if bank is None and condition in GATED:
            raise SophiaError(f"the condition {condition} needs a bank: build one with `sophia-eval build`")
        if bank is None or condition not in (*GATED, "greedy"):
            return Arm(condition, sampling=sampling)
        layers = None if self.layers is None else parse_layers(self.layers)
        arm = Arm(condition, self.recipe, self.alpha, layers, self.seed, self.target, self.min_dwell, sampling)
        policy = Policy(arm, bank)
        return replace(arm, alpha=policy.alpha, layers=policy.layers, seed=policy.seed)


def recommended_sampling(name: str, generation_config: Any) -> Sampling:
    """The generation config's settings, else the model card's where a preset has them, else transformers' defaults."""
    names = ("temperature", "top_k", "top_p", "min_p")
    settings = {name: value for name in names if (value := getattr(generation_config, name)) is not None}
    return Sampling(**{"temperature": 1.0, "top_k": 50, **preset(name).sampling, **settings})


class SteeredGenerator:
    """A target model, and the embedders that its banks need, each loaded once.

    Args:
        model: The model to steer. `from_pretrained` loads one.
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
        self, model: Model, embedder: str | Model | None = None, batch_size: int | None = None, compile: bool = False
    ) -> None:
        self.model = model
        self.backend: Backend = NativeBackend(model, self.embedder, batch_size, compile)
        self.recommended = recommended_sampling(model.name, model.network.generation_config)
        self._embedder = embedder
        self._embedders: dict[ModelId | None, NativeBackend] = {}

    @classmethod
    def from_pretrained(
        cls, name: str, options: LoadOptions | None = None, embedder: str | None = None, batch_size: int | None = None
    ) -> "SteeredGenerator":
        """Load a hub model or a folder."""
        return cls(load(name, options), embedder, batch_size)

    def generate(
        self,
        questions: Sequence[str],
        dataset: str,
        bank: Bank | str | Path | None = None,
        condition: str = "sophia",
        steering: Steering | None = None,
        max_tokens: int = 1024,
    ) -> list[Generation]:
        """Answer questions under a dataset's prompt. Without `bank`, a steered condition uses the one that ships."""
        if isinstance(questions, str):
            raise SophiaError("`questions` is one string: give a list of them")
        if not isinstance(bank, Bank) and (bank is not None or condition in GATED):
            bank = Shelf(bank, self.model.name)[dataset]
        if bank:
            check_prompt(bank, self.model.tokenizer.prompt_hash(find_benchmark(dataset)))
        arms = ((steering or Steering()).arm(condition, bank, recommended=self.recommended),)
        requests = [self.request(dataset, question, max_tokens, arms, bank) for question in questions]
        return [result.generation for result in sorted(self.stream(requests), key=lambda result: result.request)]

    def request(
        self, dataset: str, question: str, max_tokens: int, arms: tuple[Arm, ...], bank: Bank | None
    ) -> Request:
        tokens = self.model.tokenizer.chat(find_benchmark(dataset).prompt(question))
        return Request(tokens, max_tokens, arms, bank, question, question_hash(question))

    def replay(self, bank: Bank, prefix: Prefix, arms: tuple[Arm, ...], fires: bool = True) -> Request:
        """A request for the one step that follows a held-out prefix, whose question has been looked up."""
        assert prefix.question is not None
        request = self.request(bank.dataset, prefix.question, len(prefix.tokens) + bank.rules.longest_step, arms, bank)
        return replace(
            request,
            sample=prefix.question_hash,
            prefix=list(prefix.tokens),
            fires=fires,
            state=prefix.state,
            one_step=True,
        )

    def stream(self, requests: Sequence[Request], label: str | None = None) -> Iterator[Result]:
        """The result of every arm of every request, in the order in which they end. `label` names a progress bar."""
        for bank in {request.bank for request in requests if request.bank}:
            self.check(bank)
        limits = [min(each.max_tokens, self.model.context - len(each.prompt)) for each in requests]
        budgets = [limit - len(each.prefix) for limit, each in zip(limits, requests, strict=True) for _ in each.arms]
        given = sum(len(each.prompt) + len(each.prefix) for each in requests)  # reading them takes time too
        with Progress(label, budgets, given=given) as progress:
            for result in self.backend.generate(requests, progress.advance):
                progress.end(limits[result.request] - result.generation.tokens)
                yield result

    def check(self, bank: Bank) -> None:
        """Refuse a bank of another model."""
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
