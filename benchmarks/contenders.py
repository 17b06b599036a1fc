"""Each way to answer the same prompts. A contender loads what it needs, and returns the work to be timed."""

import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace

import torch
from synthetic import random_bank, random_model, random_questions
from transformers import AutoModelForCausalLM, GenerationConfig

from sophia_eval.bank.recipes import Signal, find_recipe
from sophia_eval.bank.shelf import Shelf
from sophia_eval.bank.store import Bank, Fitted
from sophia_eval.engine.generator import SteeredGenerator, Steering
from sophia_eval.engine.load import LoadOptions, load, load_tokenizer
from sophia_eval.engine.model import Model
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.steering.request import Request

GSM8K = find_benchmark("gsm8k")
# The text and the number of useful tokens of each response: padding and tokens after the end do not count.
Work = Callable[[], list[tuple[str, int]]]


def prepare(name: str, options: Namespace) -> tuple[Model, Work]:
    """`name` is `kind[/recipe][@vllm or @int8][:batch size][*multiple of the questions]`."""
    name, _, multiple = name.partition("*")
    kind, _, size = name.partition(":")
    count = options.questions * int(multiple or 1)
    kind, _, engine = kind.partition("@")
    kind, _, recipe = kind.partition("/")
    if "vllm" in (kind, engine):
        model = load(options.model, LoadOptions(engine="vllm", engine_args=options.vllm))
    elif options.random:
        model = random_model(options.random)
    elif kind in _PEERS:
        model = load_plainly(options.model)
    else:
        model = load(options.model, LoadOptions(quantize=engine or None))
    questions = (
        random_questions(count) if options.random else [each.question for each in GSM8K.problems("test")[:count]]
    )
    if kind not in _PEERS:
        return model, _ours(model, questions, kind.split("+"), recipe or "paper", int(size) if size else None, options)
    prompts = [model.tokenizer.chat(GSM8K.prompt(question)) for question in questions]
    return model, _PEERS[kind](model, prompts, options.tokens, size)


def load_plainly(name: str) -> Model:
    """As transformers loads it, which on a CPU is all in float32."""
    options = LoadOptions().settled()
    network = AutoModelForCausalLM.from_pretrained(name, dtype=options.dtype, device_map=options.device)
    return Model(network, load_tokenizer(name, options), name)


def _useful(model: Model, tokens: list[int]) -> tuple[str, int]:
    end = next((at + 1 for at, token in enumerate(tokens) if token in model.traits.end_tokens), len(tokens))
    return model.tokenizer.decode(tokens[:end]), end


def _hf(model: Model, prompts: list[list[int]], tokens: int, size: str) -> Work:
    """`lm_eval --model hf`, from the requests on: what comes before them is the same for `--model sophia`."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    counts: dict[str, int] = {}

    class Counting(HFLM):
        def _model_generate(self, context: torch.Tensor, **options: object) -> torch.Tensor:
            output = super()._model_generate(context, **options)
            counts.update(_useful(model, row) for row in output[:, context.shape[1] :].tolist())
            return output

    backend = model.tokenizer.backend
    peer = Counting(model.network, tokenizer=backend, batch_size=size)
    settings = {"until": [], "do_sample": False, "max_gen_toks": tokens}
    requests = [Instance("generate_until", {}, (backend.decode(each), settings), 0) for each in prompts]
    return lambda: [(text, counts[text]) for text in peer.generate_until(requests)]


def _generate(model: Model, prompts: list[list[int]], tokens: int, size: str) -> Work:
    def batch(rows: list[list[int]]) -> list[tuple[str, int]]:
        width = max(map(len, rows))
        ids = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=model.device)
        output = model.network.generate(
            ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=tokens, do_sample=False
        )
        return [_useful(model, row) for row in output[:, width:].tolist()]

    return lambda: [
        each for start in range(0, len(prompts), int(size)) for each in batch(prompts[start : start + int(size)])
    ]


def _generate_batch(model: Model, prompts: list[list[int]], tokens: int, size: str) -> Work:
    config = GenerationConfig(
        max_new_tokens=tokens, do_sample=False, eos_token_id=sorted(model.traits.end_tokens) or -1
    )

    def work() -> list[tuple[str, int]]:
        found = {
            tuple(each.prompt_ids): each.generated_tokens
            for each in model.network.generate_batch(prompts, config).values()
        }
        return [_useful(model, found[tuple(each)]) for each in prompts]

    return work


def _vllm(model: Model, prompts: list[list[int]], tokens: int, size: str) -> Work:
    """Plain vLLM, with none of our hooks. It runs in this process, as ours does, and makes no text while timed."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    llm = LLM(model.name, dtype=model.dtype, **model.arguments)
    settings = SamplingParams(temperature=0, max_tokens=tokens, detokenize=False)
    llm.generate({"prompt_token_ids": [1, 2]}, SamplingParams(max_tokens=1), use_tqdm=False)
    requests = [{"prompt_token_ids": each} for each in prompts]
    return lambda: [
        _useful(model, each.outputs[0].token_ids) for each in llm.generate(requests, settings, use_tqdm=False)
    ]


def _idle(bank: Bank) -> Bank:
    """Both recipes pool and patch, too weakly to change the text. `conclude` gets no probe, and never closes."""
    finish = replace(bank.recipes["finish"], alpha=1e-12)
    recipes = {"finish": finish, "conclude": Fitted(finish.alpha, {"conclude": finish.vectors["finish"]})}
    return replace(bank, recipes=recipes, rules=replace(bank.rules, plain_cap=2**20, fewest_distinct=0))


def _ours(
    model: Model, questions: list[str], conditions: list[str], recipe: str, size: int | None, options: Namespace
) -> Work:
    """`greedy+sophia` decodes both conditions together, as `sophia-eval run` does. Greedy alone uses no bank."""
    embedder = random_model(options.random, seed=1) if options.random and conditions != ["greedy"] else None
    generator, bank = SteeredGenerator(model, embedder, size, options.compile), None
    if conditions != ["greedy"]:
        bank = random_bank(model, embedder) if embedder else Shelf(options.bank, model.name)["gsm8k"]
        bank = _idle(bank) if options.idle else bank
    arms = tuple(Steering(recipe).arm(condition, banked=bool(bank)) for condition in conditions)
    if bank and Signal.FEATURE in find_recipe(recipe).signals:
        generator.embedder(bank)
    requests = [
        Request(model.tokenizer.chat(GSM8K.prompt(each)), options.tokens, arms, bank, each, each) for each in questions
    ]
    list(generator.stream([replace(requests[0], prompt=[1, 2], max_tokens=1)]))  # vLLM starts when it is first needed

    def work() -> list[tuple[str, int]]:
        found = sorted(generator.stream(requests), key=lambda each: (each.arm, each.request))
        return [(each.generation.text, each.generation.tokens) for each in found]

    return work


_PEERS = {"vllm": _vllm, "hf": _hf, "generate": _generate, "generate_batch": _generate_batch}
