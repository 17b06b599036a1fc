"""Decoding that can be killed and resumed: each response is kept as it ends, by its arm and its sample."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from sophia_eval import __version__
from sophia_eval.bank.recipes import find_recipe
from sophia_eval.bank.user_code import code_version
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.reasoning.generation import Generation
from sophia_eval.steering.arms import Arm
from sophia_eval.steering.request import Request
from sophia_eval.store.cache import Journal


def recipe_source(arm: Arm) -> str | None:
    return arm.recipe and code_version(find_recipe(arm.recipe))


def decode(
    generator: SteeredGenerator, requests: Sequence[Request], folder: Path, label: str
) -> list[list[Generation]]:
    """[request][arm]. Only what the folder lacks is decoded."""
    model = generator.model
    journal = Journal(folder, __version__, model.numerics, model.stopping, str(model.tokenizer.delimiters))

    def key(arm: Arm, request: Request) -> tuple[object, object]:
        sample = vars(request) | {"arms": None, "bank": request.bank and request.bank.hash}
        del sample["expected"], sample["readings"]
        return (asdict(replace(arm, label="")), recipe_source(arm)), sample

    todo = [
        replace(request, arms=missing)
        for request in requests
        if (missing := tuple(arm for arm in request.arms if key(arm, request) not in journal))
    ]
    for result in generator.stream(todo, label):
        request = todo[result.request]
        journal[key(request.arms[result.arm], request)] = result.generation
    return [[journal[key(arm, request)] for arm in request.arms] for request in requests]
