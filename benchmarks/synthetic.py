"""Models with random weights, with a tokenizer and a bank to match. They need no download and never stop early."""

import numpy as np
import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from sophia_eval.bank.store import Bank
from sophia_eval.engine.load import Model, Tokenizer, default_device, default_dtype
from sophia_eval.presets import probe_layer
from sophia_eval.states import Scale, States
from sophia_eval.steps import StepRules

_NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
SHAPES = {"qwen3-4b": (151936, 2560, 9728, 36, 32, 8, 128), "small": (4096, 256, 768, 6, 4, 2, 64)}
_STEP_TOKENS = 40


def random_model(shape: str, seed: int = 0) -> Model:
    config = Qwen3Config(
        **dict(zip(_NAMES, SHAPES[shape], strict=True)), max_position_embeddings=40960, initializer_range=0.1
    )
    words = [f" w{token}" if token % _STEP_TOKENS else f". Wait, w{token}" for token in range(config.vocab_size)]
    backend = Backend(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token=" w1"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(" ", "merged_with_next"), decoders.Fuse()
    torch.manual_seed(seed)
    with torch.device(default_device()):
        network = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, default_dtype(default_device())))
    return Model(network, Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend)), f"random-{shape}")


def random_questions(count: int) -> list[str]:
    rng = np.random.default_rng(0)
    return ["".join(f" w{token}" for token in rng.integers(4000, size=rng.integers(40, 120))) for _ in range(count)]


def random_bank(target: Model, embedder: Model) -> Bank:
    """Two states, so that the paper's gate fires about every other step."""
    rng, width, depth = np.random.default_rng(0), target.config.hidden_size, len(target.blocks)
    layers = tuple(range(depth // 2, depth))
    scale = Scale(np.zeros(width, np.float32), np.ones(width, np.float32))
    return Bank(
        target=target.id,
        embedder=embedder.id,
        dataset="gsm8k",
        prompt=target.tokenizer.prompt_hash("gsm8k"),
        max_tokens=0,
        rules=StepRules(),
        layers=layers,
        probe=probe_layer(layers),
        seed=0,
        alpha=0.05,
        finish_alpha=0.05,
        threshold=0.5,
        questions={},
        prefixes=(),
        finish_prefixes=(),
        settings={},
        summary={},
        states=States(scale, rng.standard_normal((2, width), np.float32) * 1e-3),
        probe_scale=scale,
        vectors={
            name: rng.standard_normal((len(layers), width), np.float32) for name in ("exit.0", "exit.1", "finish")
        },
    )
