"""A loaded model, and what the engine needs to know about it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from sophia_eval.bank.presets import preset
from sophia_eval.engine.checkpoint import Checkpoint, fingerprint_as_loaded, sample_fingerprint
from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.method import Method
from sophia_eval.problems.benchmark import Verbatim
from sophia_eval.steering.arms import Arm, Sampling
from sophia_eval.steering.request import Request
from sophia_eval.steering.turn import Traits
from sophia_eval.store.identity import ModelId, public_name


def context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


def served_context(context: int, arguments: Mapping[str, Any]) -> int:
    """vLLM's `max_model_len` can shorten it, unless that is -1 or `auto`."""
    given = arguments.get("max_model_len")
    return min(context, given) if isinstance(given, int) and given > 0 else context


def end_tokens(generation_config: Any, tokenizer: Tokenizer) -> frozenset[int]:
    configured = generation_config.eos_token_id
    tokens = [*(configured if isinstance(configured, list) else [configured]), tokenizer.backend.eos_token_id]
    return frozenset(token for token in tokens if token is not None)


def recommended_sampling(name: str, generation_config: Any) -> Sampling:
    """The generation config's settings, else the model card's where a preset has them, else transformers' defaults."""
    names = ("temperature", "top_k", "top_p", "min_p")
    settings = {name: value for name in names if (value := getattr(generation_config, name)) is not None}
    return Sampling(**{"temperature": 1.0, "top_k": 50, **preset(name).sampling, **settings})


@dataclass(frozen=True)
class Profile:
    """All that a run must know of a model before it decodes. It can be read without loading any weights."""

    id: ModelId
    dtype: str
    quantize: str | None
    tokenizer: Tokenizer
    traits: Traits

    @property
    def context(self) -> int:
        return self.traits.context

    @property
    def end_tokens(self) -> frozenset[int]:
        return self.traits.end_tokens

    def asked_by(self, arm: Arm, request: Request) -> Request:
        """With the prompt as this arm's method would have it."""
        method, posed = self.traits.policy(arm, request.bank).method, request.posed
        if request.prefix or (method.thinks and type(method).prompt is Method.prompt):
            return request
        if chat := (posed.chat if isinstance(posed, Verbatim) else None if isinstance(posed, str) else posed):
            last = max(at for at, message in enumerate(chat) if message["role"] == "user")
            posed = [
                each | {"content": method.prompt(each["content"])} if at == last else each
                for at, each in enumerate(chat)
            ]
        else:
            posed = type(posed)(method.prompt(str(posed)))  # type: ignore[arg-type]
        tokenizer = self.tokenizer
        prompt = tokenizer.chat(posed, request.thinking) if method.thinks else tokenizer.without_thinking(posed)
        return replace(request, prompt=prompt)

    @cached_property
    def key(self) -> str:
        """Of all in it that decides a response. The context counts through each response's own limit."""
        numerics = self.id.fingerprint, self.dtype, self.quantize
        return digest(numerics, sorted(self.end_tokens), str(self.tokenizer.delimiters))


def traits(name: str, config: Any, generation_config: Any, tokenizer: Tokenizer, context: int) -> Traits:
    ends, advice = end_tokens(generation_config, tokenizer), recommended_sampling(name, generation_config)
    return Traits(tokenizer, ends, context, advice, config.get_text_config().model_type)


class Model:
    """A decoder-only transformers model with its tokenizer. A network that the caller loaded is left as it was.

    Args:
        network: The transformers model, or a PEFT model around one.
        tokenizer: Its tokenizer, wrapped.
        name: A hub id or a folder, for messages and stored files.
    """

    def __init__(self, network: Any, tokenizer: Tokenizer, name: str) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.quantize: str | None = None
        self._id: tuple[list[tuple[int, int]], ModelId] | None = None
        if hasattr(network, "get_base_model"):
            if network.active_peft_config.is_prompt_learning:
                raise SophiaError(f"cannot steer {name} with a prompt-learning adapter: use a LoRA adapter or none")
            network = network.get_base_model()  # the adapter's layers stay in place
        self.network = network
        self.config = network.config.get_text_config()
        self.context = context_length(self.config)
        self.parameters = network.num_parameters()
        self.decoder = network.get_decoder()
        depth = getattr(self.config, "num_hidden_layers", None)
        stacks = [
            part for part in self.decoder.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == depth
        ]
        if network.config.is_encoder_decoder or not stacks:
            raise SophiaError(f"cannot steer {name}: {type(network).__name__} is not one stack of decoder blocks")
        self.blocks = stacks[0]

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def dtype(self) -> str:
        """Of its arithmetic, whatever the weights are held in."""
        return str(self.network.dtype).removeprefix("torch.")

    @property
    def numerics(self) -> tuple[str, str, str | None]:
        """All that decides its outputs, for the keys of caches."""
        return self.id.fingerprint, self.dtype, self.quantize

    @property
    def traits(self) -> Traits:
        return traits(self.name, self.config, self.network.generation_config, self.tokenizer, self.context)

    @property
    def profile(self) -> Profile:
        return Profile(self.id, self.dtype, self.quantize, self.tokenizer, self.traits)

    @property
    def version(self) -> list[tuple[int, int]]:
        """Changes when its owner trains it or loads other weights into it."""
        return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in self.network.parameters()]

    @property
    def id(self) -> ModelId:
        if self._id is None or self._id[0] != self.version:
            self.id = self._identify()
        assert self._id
        return self._id[1]

    @id.setter
    def id(self, known: ModelId) -> None:
        self._id = self.version, known

    def _identify(self) -> ModelId:
        """For a network that we did not load: its checkpoint's name for it, unless it has changed since."""
        source, revision = self.network.name_or_path, getattr(self.network.config, "_commit_hash", None)
        with suppress(OSError, ValueError):
            checkpoint = Checkpoint.find(source, revision=revision, local_files_only=True) if source else None
            if checkpoint and checkpoint.holds(self.network):
                return self.named(checkpoint.fingerprint(self.network.config), checkpoint.revision)
        return self.named(fingerprint_as_loaded(self.network), revision)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without dropout, for as long as we use a model that its owner may be training."""
        training = [part for part in self.network.modules() if part.training]
        self.network.eval()
        try:
            yield
        finally:
            for part in training:
                part.training = True

    def named(self, fingerprint: str, revision: str | None, weights: Iterable[torch.Tensor] | None = None) -> ModelId:
        name, sample = public_name(self.name), sample_fingerprint(weights or self.decoder.parameters())
        return ModelId(name, fingerprint, None if ":" in name else revision, sample)


class Served(Model):
    """A model whose weights vLLM will load, with these `arguments`. Its network has shapes alone."""

    def __init__(
        self, network: Any, tokenizer: Tokenizer, name: str, device: str, arguments: Mapping[str, Any]
    ) -> None:
        super().__init__(network, tokenizer, name)
        self.arguments = dict(arguments)
        self.context = served_context(self.context, arguments)
        self._device = torch.device(device)

    @property
    def device(self) -> torch.device:
        return self._device
