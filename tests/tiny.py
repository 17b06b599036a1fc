"""Tiny random models, a byte-level tokenizer, and banks for them."""

from dataclasses import replace

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from sophia_eval.bank.store import Bank, Fitted
from sophia_eval.engine.model import Model
from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.steering.request import Request

WIDTH = 32
RULES = StepRules(thinking_piece=24, plain_piece=24, thinking_cap=24, plain_cap=24)
TEMPLATE = "{% for message in messages %}<user>{{ message.content }}{% endfor %}<model>"
# Whole phrases as single tokens, so that a random model often writes a marker.
PHRASES = [
    f"{stop}{marker}{after}" for stop in (". ", "\n", "? ") for marker in ("Wait", "So", "But") for after in " ,l"
]
SHAPE = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
}
GEMMA = {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 4,
    "final_logit_softcapping": 30.0,
}


def tokenizer(special=(), template=TEMPLATE, phrases=PHRASES):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<pad>")
    wrapped.add_tokens(list(phrases))
    wrapped.add_special_tokens({"additional_special_tokens": ["<user>", "<model>", *special]})
    wrapped.chat_template = template
    return wrapped


def model(kind="llama", seed=0, words=None, vision=None, **changes):
    words = words or tokenizer()
    settings = SHAPE | {
        "vocab_size": len(words),
        "eos_token_id": words.eos_token_id,
        "pad_token_id": words.pad_token_id,
    }
    if kind.startswith("gemma4"):
        settings |= GEMMA | {"vocab_size_per_layer_input": len(words)}
    if kind == "qwen3":
        settings["head_dim"] = 16
    settings = settings | {"bos_token_id": None} | changes
    # Gemma 4 as it ships keeps its blocks under `language_model`.
    if kind == "gemma4":
        settings = {"text_config": settings, "vision_config": vision, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(kind, **settings)
    torch.manual_seed(seed)
    network = transformers.AutoModelForCausalLM.from_config(config)
    network.get_output_embeddings().weight.data[[words.vocab[each] for each in PHRASES if each in words.vocab]] *= 1.3
    network.generation_config.eos_token_id = words.eos_token_id
    return Model(network.eval(), Tokenizer(words), f"tiny-{kind}")


def scripted(words, follows):
    """A Llama with idle blocks, which answers each listed token with the next. Its last 4 dimensions are free."""
    made = model(words=words)
    for name, weight in made.network.named_parameters():
        weight.data.fill_("norm" in name)
    for dimension, (token, successor) in enumerate(follows.items()):
        [token], [successor] = made.tokenizer.encode(token), made.tokenizer.encode(successor)
        made.network.get_input_embeddings().weight.data[token, dimension] = 1
        made.network.get_output_embeddings().weight.data[successor, dimension] = 1
    return made


def save(model, folder):
    model.network.save_pretrained(folder)
    model.tokenizer.backend.save_pretrained(folder)
    return str(folder)


def bank(target, embedder, states=2, threshold=0.4, **changes):
    """Random states and vectors: enough to make every gate fire often."""
    rng = np.random.default_rng(0)
    centroids = rng.standard_normal((states, WIDTH), np.float32) * 0.1
    names = [*(f"exit.{state}" for state in range(states)), "global", "finish", "goto.0.1"]
    vectors = {name: rng.standard_normal((2, WIDTH), np.float32) for name in names}

    def scale(kind):
        return {f"{kind}.mean": np.zeros(WIDTH), f"{kind}.std": np.ones(WIDTH)}

    finish = Fitted(0.3, {"finish": vectors.pop("finish")}, scale("probe"), {"threshold": threshold})
    settings = {
        "target": target.id,
        "embedder": embedder.id,
        "dataset": "starter",
        "prompt": target.tokenizer.prompt_hash(find_benchmark("starter")),
        "max_tokens": 80,
        "rules": RULES,
        "layers": (2, 3),
        "recipes": {"paper": Fitted(0.3, vectors, scale("feature") | {"centroids": centroids}), "finish": finish},
    }
    return Bank(**settings | changes)


def every_recipe(target, embedder):
    two, rng = bank(target, embedder), np.random.default_rng(1)
    vector = rng.standard_normal((2, WIDTH))
    probe = {"settled": rng.standard_normal(WIDTH)}, {"bias": -0.5, "threshold": 0.5}
    states = {f"advance.{name}": each for name, each in two.recipes["paper"].arrays.items()}
    others = {
        "advance": Fitted(
            0.3, {f"advance.exit.{state}": vector for state in (0, 1)}, states, {"states_from": "target"}
        ),
        "conclude": Fitted(0.1, {"conclude": vector}, *probe),
        "seal": Fitted(3.0, {"seal": vector}, settings={"layer": 2}),
        "gguf": Fitted(0.5, {"gguf": vector}),
    }
    return replace(two, recipes=two.recipes | others)


def results(generator, requests):
    """In the order of requests, then arms."""
    return sorted(generator.stream(requests), key=lambda result: (result.request, result.arm))


def replay(generator, bank, prefix, arms):
    """The request for the step after a prefix of the starter set."""
    prompt = generator.model.tokenizer.chat(find_benchmark("starter").prompt(prefix.question))
    return replace(Request.after(prefix, prompt, bank), arms=arms)
