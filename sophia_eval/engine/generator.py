"""The steered generator, usable without lm-eval."""

import platform
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, overload

import torch

from sophia_eval.bank.presets import probe_layer
from sophia_eval.bank.recipes import find_recipe
from sophia_eval.bank.shelf import Shelf, check_delimiters, check_prompt, check_shape, check_weights, embedder_source
from sophia_eval.bank.store import Bank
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
from sophia_eval.steering.arms import CONTROLS, SEED, Arm, Sampling
from sophia_eval.steering.request import Request, Result
from sophia_eval.store.identity import ModelId


@dataclass(frozen=True)
class Steering:
    """A recipe with its settings. What is None comes from the bank, or from the recipe's own defaults.

    Args:
        recipe: A built-in one, such as `paper`, `advance` or `settle`, or yours as `module:Class`.
        alpha: The strength of Eq. 9.
        layers: Those to patch, among the bank's, as `18-35`, `20` or `3+7-9`.
        seed: Of the random control, and of the `sampling` baseline.
        target: The state that `goto` aims for.
        min_dwell: Steps in one state before the paper's gate fires.
        settings: Any others that the recipe or the baseline declares.

    Example:
        >>> Steering("finish", alpha=0.0125).arm("random")
        Arm(method='finish', control='random', settings={'alpha': 0.0125})
    """

    recipe: str = "paper"
    alpha: float | None = None
    layers: str | int | None = None
    seed: int | None = None
    target: int | None = None
    min_dwell: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        kind = find_recipe(Arm.parse(self.recipe).method)
        if self.seed is not None and type(self.seed) is not int:
            raise SophiaError(f"seed is {self.seed!r}: give a whole number")
        if self.target is not None and "target" not in kind.Settings.model_fields:
            raise SophiaError(f"the recipe {kind.name} takes no target state: leave it out, or choose goto")

    def arm(self, condition: str = "sophia", banked: bool = True) -> Arm:
        """A condition of the recipe, or a baseline. Without a bank, no recipe watches `greedy`."""
        if condition in CONTROLS and (banked or condition != "greedy"):
            common = {name: getattr(self, name) for name in ("alpha", "layers", "seed", "target", "min_dwell")}
            arm = Arm.parse(self.recipe).under(condition).given(**common)
        elif (arm := Arm.parse(condition)).is_recipe:
            raise SophiaError(f"{condition} is a recipe, and no condition: name it with recipe= or --recipe")
        arm = replace(arm, settings={**self.settings, **arm.settings})
        arm.kind.checked(arm.settings)
        return arm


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
        steering = steering or Steering()
        arms = (steering.arm(condition, banked=bank is not None),)
        if not isinstance(bank, Bank) and (bank is not None or arms[0].is_recipe):
            shelf = Shelf(bank, self.model.name)
            bank = shelf.find(benchmark, transfer) if benchmark else shelf.usual()
        if bank and benchmark and not transfer:
            check_prompt(bank, self.model.tokenizer.prompt_hash(benchmark))
        if sampling is None:
            sampling = Sampling(seed=(bank.seed if bank else SEED) if steering.seed is None else steering.seed)
        requests, turns, profile = [], Counter[str](), self.model.profile
        for prompt in prompts:
            text = _question_in(prompt)
            posed = benchmark.prompt(text) if benchmark and isinstance(prompt, str) else prompt
            request = Request(self.model.tokenizer.chat(posed), max_tokens, arms, bank, text, question_hash(text))
            request = profile.asked_by(arms[0], replace(request, sampling=sampling, posed=posed))
            requests.append(request.again(turns[request.sample]))
            turns[request.sample] += 1
        made = [result.generation for result in sorted(self.stream(requests), key=lambda result: result.request)]
        return made[0] if alone else made

    def stream(self, requests: Sequence[Request], label: str | None = None) -> Iterator[Result]:
        """The result of every arm of every request, in the order in which they end. `label` names a progress bar."""
        for bank in {request.bank for request in requests if request.bank}:
            self.check(bank)
        for bank in {
            request.bank for request in requests if request.bank and any(arm.is_recipe for arm in request.arms)
        }:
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
            self.backend.make_room()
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
