"""Models with random weights, with a tokenizer and a bank to match. They need no download and never stop early."""

import numpy as np
import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from sophia_eval.bank.store import Bank, Fitted
from sophia_eval.engine.load import LoadOptions
from sophia_eval.engine.model import Model
from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.problems.benchmark import find_benchmark

_NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
SHAPES = {
    "qwen3-4b": (151936, 2560, 9728, 36, 32, 8, 128),
    "small": (4096, 256, 768, 6, 4, 2, 64),
    "thin": (1024, 16, 16, 1, 1, 1, 16),
}
_STEP_TOKENS = 40


def random_model(shape: str, seed: int = 0) -> Model:
    config = Qwen3Config(
        **dict(zip(_NAMES, SHAPES[shape], strict=True)), max_position_embeddings=40960, initializer_range=0.1
    )
    words = [f" w{token}" if token % _STEP_TOKENS else f". Wait, w{token}" for token in range(config.vocab_size)]
    backend = Backend(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token=" w1"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(" ", "merged_with_next"), decoders.Fuse()
    torch.manual_seed(seed)
    options = LoadOptions().settled()
    with torch.device(options.device):
        network = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype))
    return Model(network.eval(), Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend)), f"random-{shape}")


def random_questions(count: int) -> list[str]:
    rng = np.random.default_rng(0)
    return ["".join(f" w{token}" for token in rng.integers(4000, size=rng.integers(40, 120))) for _ in range(count)]


def random_bank(target: Model, embedder: Model) -> Bank:
    """Two states, so that the paper's gate fires about every other step."""
    rng, width, depth = np.random.default_rng(0), target.config.hidden_size, len(target.blocks)
    layers = tuple(range(depth // 2, depth))

    def scale(kind: str) -> dict:
        return {f"{kind}.mean": np.zeros(width), f"{kind}.std": np.ones(width)}

    centroids = rng.standard_normal((2, width), np.float32) * 1e-3
    vectors = {name: rng.standard_normal((len(layers), width), np.float32) for name in ("exit.0", "exit.1", "finish")}
    recipes = {
        "finish": Fitted(0.05, {"finish": vectors.pop("finish")}, scale("probe"), {"threshold": 0.5}),
        "paper": Fitted(0.05, vectors, scale("feature") | {"centroids": centroids}),
    }
    prompt = target.tokenizer.prompt_hash(find_benchmark("gsm8k"))
    return Bank(target.id, "gsm8k", prompt, layers, recipes, embedder.id)
