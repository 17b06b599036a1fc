"""Loading a model and its tokenizer."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import cached_file

from sophia_eval.engine.checkpoint import Checkpoint
from sophia_eval.engine.model import Model, Profile, Served, context_length, served_context, traits
from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.engine.vllm import options as vllm_options
from sophia_eval.errors import SophiaError, first_line, require_choice
from sophia_eval.reasoning.thinking import Delimiters
from sophia_eval.store.identity import ModelId, public_name

logger = logging.getLogger(__name__)

ENGINES = ("native", "vllm")


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model.

    Args:
        device: By default a GPU if there is one.
        dtype: Of the arithmetic: by default bfloat16 on a GPU, and float32 on a CPU.
        revision, parallelize, trust_remote_code: As for `lm_eval --model hf`.
        quantize: `int8` for integer linear layers on a CPU.
        think_start_token, think_end_token: Text or a token id, for a model whose delimiters cannot be found.
        engine: `native`, or `vllm`.
        engine_args: For vLLM, as for `lm_eval --model vllm`.

    Example:
        >>> options = LoadOptions(device="cpu", quantize="int8")
    """

    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    parallelize: bool = False
    trust_remote_code: bool = False
    quantize: str | None = None
    think_start_token: str | int | None = None
    think_end_token: str | int | None = None
    engine: str = "native"
    engine_args: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def settled(self) -> "LoadOptions":
        """With the device and dtype that will be used."""
        self._check_engine()
        gpu = torch.cuda.is_available() and not self.quantize
        device = self.device or (f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if gpu else "cpu")
        # bfloat16 is the faster on a GPU that has it, and the slower on most CPUs.
        fast = device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False)
        settled = replace(self, device=device, dtype=self.dtype or ("bfloat16" if fast else "float32"))
        if self.quantize is not None:
            require_choice("quantize", self.quantize, ("int8",))
            on_x86 = torch.backends.quantized.engine in ("x86", "fbgemm") and torch.backends.mkldnn.is_available()
            if not (settled.float32_on_cpu and on_x86):
                raise SophiaError("quantize=int8 runs on an x86 CPU, in float32: leave it out, or the device and dtype")
        return settled

    def _check_engine(self) -> None:
        require_choice("engine", self.engine, ENGINES)
        if self.engine == "native":
            if self.engine_args:
                raise SophiaError(f"{min(self.engine_args)} is an argument of vLLM: pass engine=vllm or --engine vllm")
            return
        if self.quantize or self.parallelize:
            raise SophiaError("under vLLM, use quantization and tensor_parallel_size for quantize and parallelize")
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise SophiaError("vLLM starts its own processes: launch one, and use tensor_parallel_size or --shard")
        vllm_options.check(self.engine_args)

    @property
    def precision(self) -> str | None:
        """What changes a model's outputs besides its dtype. Results are labelled with it."""
        return self.quantize or vllm_options.precision(self.engine_args)

    @property
    def float32_on_cpu(self) -> bool:
        return (self.device, self.dtype, self.parallelize) == ("cpu", "float32", False)

    def thinking_as(self, stored: Delimiters | None) -> "LoadOptions":
        """With the delimiters that were stored with a bank or with traces, unless others are given."""
        given = self.think_start_token is not None or self.think_end_token is not None
        return (
            self if given or not stored else replace(self, think_start_token=stored.start, think_end_token=stored.end)
        )

    def for_another_model(self, revision: str | None = None) -> "LoadOptions":
        """For an embedder or a namer. It is never quantized, so that a bank's states stay where they were fitted."""
        return LoadOptions(self.device, self.dtype, revision, self.parallelize, self.trust_remote_code)


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SophiaError(
            f"cannot load {name} ({first_line(error)}): check the name and the connection to the hub, or name a folder"
        ) from error
    except (ValueError, SafetensorError) as error:
        raise SophiaError(
            f"cannot load {name} ({first_line(error)}): name a whole transformers language model"
        ) from error


def read_config(name: str, options: LoadOptions) -> Any:
    """The model's configuration, without loading any weights."""
    with loading(name):
        config = AutoConfig.from_pretrained(
            name, revision=options.revision, trust_remote_code=options.trust_remote_code
        )
    if config.is_encoder_decoder:
        raise SophiaError(f"{name} is an encoder-decoder model ({config.model_type}): use a decoder-only one")
    return config


def read_generation_config(name: str, options: LoadOptions) -> Any:
    try:
        return GenerationConfig.from_pretrained(name, revision=options.revision)
    except OSError:  # it is optional
        return GenerationConfig.from_model_config(read_config(name, options))


def read_id(name: str, options: LoadOptions) -> ModelId:
    """Without loading the model, where its checkpoint has the usual layout."""
    config = read_config(name, options)
    with loading(name):
        checkpoint = Checkpoint.find(name, revision=options.revision)
        return (
            ModelId(public_name(name), checkpoint.fingerprint(config))
            if checkpoint
            else load(name, options, is_target=False).id
        )


def read_profile(name: str, options: LoadOptions) -> Profile:
    """For settled options."""
    config, tokenizer = read_config(name, options), load_tokenizer(name, options).checked()
    context = served_context(context_length(config), options.engine_args)
    known = traits(name, config, read_generation_config(name, options), tokenizer, context)
    return Profile(read_id(name, options), str(options.dtype), options.precision, tokenizer, known)


def auto_class(config: Any) -> Any:
    """Some text models, such as Magistral, ship only together with a vision tower."""
    only_with_vision = (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return AutoModelForImageTextToText if only_with_vision else AutoModelForCausalLM


def read_tokenizer(name: str, **hub: Any) -> Any:
    """With mistral-common installed, transformers would pick a tokenizer that has no template. We ask it for one."""
    with loading(name):
        backend = AutoTokenizer.from_pretrained(name, mistral_format=False, **hub)
        if not backend.chat_template and find_spec("mistral_common"):
            options = {"revision": hub.get("revision"), "_raise_exceptions_for_missing_entries": False}
            if tekken := cached_file(name, "tekken.json", **options):
                from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template

                backend.chat_template = convert_tokenizer_to_chat_template(tekken)
    return backend


def load_tokenizer(name: str, options: LoadOptions) -> Tokenizer:
    backend = read_tokenizer(name, revision=options.revision, trust_remote_code=options.trust_remote_code)
    return Tokenizer(backend, None, options.think_start_token, options.think_end_token)


def load(name: str, options: LoadOptions | None = None, is_target: bool = True, **extra: Any) -> Model:
    """An embedder is no target, and its thinking is of no concern. `extra` goes to `from_pretrained`."""
    options = (options or LoadOptions()).settled()
    config, tokenizer = read_config(name, options), load_tokenizer(name, options)
    if is_target:
        tokenizer.checked()
    if is_target and options.engine == "vllm":
        return served(name, options, config, tokenizer)

    def read(dtype: Any) -> Any:
        return auto_class(config).from_pretrained(
            name,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
            dtype=dtype,
            device_map="auto" if options.parallelize else options.device,
            **extra,
        )

    with loading(name):
        checkpoint = Checkpoint.find(name, extra.get("use_safetensors"), revision=options.revision)
        return assemble(name, options, config, tokenizer, checkpoint, read)


def served(name: str, options: LoadOptions, config: Any, tokenizer: Tokenizer) -> Served:
    """Named by its checkpoint as the native engine names it, so that banks pass between the two."""
    with loading(name):
        checkpoint = Checkpoint.find(name, revision=options.revision)
    if checkpoint is None:
        raise SophiaError(f"{name} has no checkpoint in transformers' layout, by which banks know a model: convert it")
    with init_empty_weights(include_buffers=False):
        network = auto_class(config).from_config(
            config, dtype=getattr(torch, str(options.dtype)), trust_remote_code=options.trust_remote_code
        )
    network.generation_config = read_generation_config(name, options)
    source = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    model = Served(network, tokenizer, name, str(options.device), source | dict(options.engine_args))
    own = tuple(f".{key}" for key, _ in model.decoder.named_parameters())
    body = (tensor for shard in checkpoint.shards() for key, tensor in shard.items() if f".{key}".endswith(own))
    model.id = model.named(checkpoint.fingerprint(config), checkpoint.revision, body)
    model.quantize = options.precision
    return model


def assemble(
    name: str,
    options: LoadOptions,
    config: Any,
    tokenizer: Tokenizer,
    checkpoint: Checkpoint | None,
    read: Callable[[Any], Any],
    may_compact: bool = True,
) -> Model:
    """Name a model by its checkpoint, `read` its network in the right dtype, and on a CPU hold it in one copy."""
    may_compact = may_compact and options.float32_on_cpu and not getattr(config, "quantization_config", None)
    if options.quantize and not may_compact:
        raise SophiaError("quantize=int8 takes a plain checkpoint: leave out compile, peft and delta, or quantize")
    fingerprint = checkpoint and checkpoint.fingerprint(config)
    narrow = checkpoint.narrow_dtype if checkpoint and may_compact else None
    model = Model(read(narrow or options.dtype), tokenizer, name)
    identity = model.named(fingerprint, checkpoint.revision) if checkpoint and fingerprint else model.id
    if narrow or options.quantize:
        from sophia_eval.engine.native.cpu.compact import compact

        try:
            compact(model.network, options.quantize)
            model.quantize = options.quantize
        except (AttributeError, RuntimeError, TypeError) as error:  # it reads a layer's weight itself, as Mamba does
            if options.quantize:
                raise SophiaError(f"cannot quantize {name} ({first_line(error)}): leave out quantize") from error
            logger.warning("%s is held in float32 (%s)", name, first_line(error))
            model = Model(read(options.dtype), tokenizer, name)
    model.id = identity
    return model
