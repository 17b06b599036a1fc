"""HFLM's many ways to load a model, joined to ours."""

from typing import Any

from lm_eval.models.huggingface import HFLM

from sophia_eval.engine.checkpoint import Checkpoint
from sophia_eval.engine.load import LoadOptions, assemble, auto_class, loading, read_tokenizer, served
from sophia_eval.engine.model import Model
from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.errors import SophiaError
from sophia_eval.problems.benchmark import Chat, Verbatim

_HUB = ("revision", "subfolder", "cache_dir", "local_files_only")
_OTHER_WEIGHTS = ("peft", "delta", "gguf_file", "variant", "autogptq", "gptqmodel", "tp_plan")


class LoadingHFLM(HFLM):
    """`loaded` is the model as the engine knows it."""

    loaded: Model
    tokenizer: Any

    def __init__(self, pretrained: Any, options: LoadOptions, may_compact: bool, **arguments: Any) -> None:
        name = pretrained if isinstance(pretrained, str) else pretrained.name_or_path
        if (options.quantize or options.engine != "native") and not isinstance(pretrained, str):
            raise SophiaError(
                "quantize=int8 and engine=vllm cannot use a model that you loaded: pass its name or folder"
            )
        self._options, self._may_compact = options, may_compact
        self._template_args = dict(arguments.get("chat_template_args") or {})
        if arguments.get("enable_thinking") is not None:
            self._template_args["enable_thinking"] = arguments["enable_thinking"]
        modes = {} if isinstance(pretrained, str) else {part: part.training for part in pretrained.modules()}
        with loading(name):  # HFLM demands a `think_end_token` with `enable_thinking`, and we never read its own
            super().__init__(pretrained, device=options.device, dtype=options.dtype, think_end_token="-", **arguments)
        for part, training in modes.items():
            part.training = training
        if not isinstance(pretrained, str):
            self.loaded = Model(pretrained, self._wrapped_tokenizer(name), name)
        if hasattr(self, "accelerator"):  # HFLM splits work only between several GPUs of one machine
            self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes
        self.loaded.context = min(self.loaded.context, self._max_length or self.loaded.context)
        self.loaded.tokenizer.add_bos = self.add_bos_token
        if template := self.loaded.tokenizer.template:
            self.chat_template_args = template.arguments  # for stock tasks, whose prompts lm-eval renders

    def apply_chat_template(self, chat_history: Chat, add_generation_prompt: bool = True) -> str:
        rendered = Verbatim(super().apply_chat_template(chat_history, add_generation_prompt))
        rendered.chat = chat_history
        return rendered

    def _model_call(self, *args: Any, **kwargs: Any) -> Any:
        with self.loaded.evaluating():
            return super()._model_call(*args, **kwargs)

    def _wrapped_tokenizer(self, name: str) -> Tokenizer:
        """Refuses what we cannot read before any weights load."""
        if self.backend != "causal":
            raise SophiaError(f"{name} is an encoder-decoder model: use a decoder-only one")
        options = self._options
        return Tokenizer(
            self.tokenizer, self._template_args, options.think_start_token, options.think_end_token
        ).checked()

    def _create_tokenizer(self, pretrained: Any, tokenizer: Any, **arguments: Any) -> None:
        super()._create_tokenizer(pretrained, tokenizer, **arguments)
        if type(self.tokenizer).__name__ == "MistralCommonBackend" and isinstance(tokenizer, str | None):
            source = tokenizer or getattr(pretrained, "name_or_path", pretrained)
            self.tokenizer = read_tokenizer(source, revision=arguments["revision"])

    def _create_model(self, pretrained: str, **arguments: Any) -> None:
        def read(dtype: Any) -> Any:
            HFLM._create_model(self, pretrained, **arguments | {"dtype": dtype})
            return self._model

        tokenizer = self._wrapped_tokenizer(pretrained)
        if self._options.engine == "vllm":
            self.loaded = served(pretrained, self._options, self.config, tokenizer)
            self._model = self.loaded.network
            self._model.to = lambda *_, **__: None  # it has no weights for HFLM to move
            return
        self.AUTO_MODEL_CLASS = auto_class(self.config)
        plain = not any(arguments.get(name) for name in _OTHER_WEIGHTS)
        hub = {name: arguments[name] for name in _HUB if arguments.get(name)}
        checkpoint = Checkpoint.find(pretrained, arguments.get("use_safetensors"), **hub) if plain else None
        self.loaded = assemble(
            pretrained, self._options, self.config, tokenizer, checkpoint, read, plain and self._may_compact
        )
