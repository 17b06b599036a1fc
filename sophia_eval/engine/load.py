"""Loading a model and its tokenizer, and what the engine needs to know about them."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sophia_eval.errors import SophiaError, first_line
from sophia_eval.problems import prompt
from sophia_eval.records import ModelId
from sophia_eval.steps import DELIMITERS
from sophia_eval.storage import digest


@dataclass(frozen=True)
class LoadOptions:
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    parallelize: bool = False
    trust_remote_code: bool = False


def public_name(name: str) -> str:
    """A model's name for files that get shared: a folder's path stays private."""
    return f"local:{Path(name).resolve().name}" if Path(name).exists() else name


def default_device() -> str:
    return str(PartialState().device) if torch.cuda.is_available() else "cpu"


def default_dtype(device: str) -> str:
    """bfloat16 is the faster on a GPU that has it, and the slower on most CPUs."""
    return "bfloat16" if device.startswith("cuda") and torch.cuda.is_bf16_supported() else "float32"


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SophiaError(
            f"cannot load {name} ({first_line(error)}): check the name and the connection to the hub, or name a folder"
        ) from error


def read_config(name: str, options: LoadOptions) -> Any:
    """The text model's configuration, without loading any weights."""
    with loading(name):
        config = AutoConfig.from_pretrained(
            name, revision=options.revision, trust_remote_code=options.trust_remote_code
        )
    if config.is_encoder_decoder:
        raise SophiaError(f"{name} is an encoder-decoder model ({config.model_type}): use a decoder-only one")
    return config.get_text_config()


def context_length(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or 2**31


def load_tokenizer(name: str, options: LoadOptions) -> "Tokenizer":
    with loading(name):
        return Tokenizer(
            AutoTokenizer.from_pretrained(name, revision=options.revision, trust_remote_code=options.trust_remote_code)
        )


def load(name: str, options: LoadOptions, **extra: Any) -> "Model":
    read_config(name, options)
    device = options.device or default_device()
    with loading(name):
        network = AutoModelForCausalLM.from_pretrained(
            name,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
            dtype=options.dtype or default_dtype(device),
            device_map="auto" if options.parallelize else device,
            **extra,
        )
    return Model(network, load_tokenizer(name, options), name, options.revision)


@dataclass
class Tokenizer:
    """Text to tokens and back, keeping the thinking delimiters that plain decoding strips."""

    backend: Any
    template_args: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def hidden(self) -> dict[int, str]:
        """Special tokens, which add no text."""
        delimiters = {*DELIMITERS, *DELIMITERS.values()}
        added = self.backend.added_tokens_decoder.items()
        return {index: token.content for index, token in added if token.special and token.content not in delimiters}

    def decode(self, tokens: Sequence[int]) -> str:
        shown = [token for token in tokens if token not in self.hidden]
        return self.backend.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def encode(self, text: str, special: bool = False) -> list[int]:
        return self.backend.encode(text, add_special_tokens=special, verbose=False)

    def prompt_hash(self, dataset: str) -> str:
        """Names a dataset's instruction inside this chat template."""
        return digest(self.chat(prompt(dataset, "")))

    def chat(self, message: str) -> list[int]:
        """One user turn in the model's template, with thinking on. A model without a template gets the bare text."""
        if not self.backend.chat_template:
            return self.encode(message, special=True)
        # Some templates print today's date, which would give other prompts and scores each day.
        arguments = {"enable_thinking": True, "strftime_now": date(2025, 1, 1).strftime, **self.template_args}
        turn = [{"role": "user", "content": message}]
        return self.encode(
            self.backend.apply_chat_template(turn, tokenize=False, add_generation_prompt=True, **arguments)
        )


class Model:
    """A decoder-only transformers model with its tokenizer."""

    def __init__(self, network: Any, tokenizer: Tokenizer, name: str, revision: str | None = None) -> None:
        self.name = name
        self._revision = revision
        self.tokenizer = tokenizer
        if hasattr(network, "get_base_model"):
            if network.active_peft_config.is_prompt_learning:
                raise SophiaError(f"cannot steer {name} with a prompt-learning adapter: use a LoRA adapter or none")
            network = network.get_base_model()  # the adapter's layers stay in place
        self.network = network.eval()
        self.config = network.config.get_text_config()
        self.context = context_length(self.config)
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

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        configured = self.network.generation_config.eos_token_id
        tokens = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.backend.eos_token_id]
        return frozenset(token for token in tokens if token is not None)

    @cached_property
    def id(self) -> ModelId:
        """Names the weights by a sample of each tensor, rounded so that the dtype they were loaded in is no matter."""
        hashes = set()
        for tensor in self.decoder.parameters():
            if not tensor.is_meta:
                sample = tensor.detach().flatten()[:: max(tensor.numel() // 61, 1)].cpu().bfloat16().float()
                hashes.add(hashlib.sha256(torch.where(sample.abs() < 1e-3, 0, sample).numpy().tobytes()).digest())
        fingerprint = hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:16]
        name = public_name(self.name)
        config = None if ":" in name else try_to_load_from_cache(name, "config.json", revision=self._revision)
        return ModelId(name, fingerprint, Path(config).parent.name if isinstance(config, str) else None)
