"""Every wrong trace gives hit-rate prefixes, and none is scored by a vector that has seen its question."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny

from sophia_eval.bank import hit_rate
from sophia_eval.bank.recipes import Unsupported, find_recipe
from sophia_eval.bank.store import Bank
from sophia_eval.engine.generator import SteeredGenerator, Steering
from sophia_eval.problems.identity import loose_key
from sophia_eval.store.cache import ArrayCache
from sophia_eval.store.traces import TraceSet


@pytest.mark.parametrize("name", ["paper", "advance"])
def test_a_questions_residuals_move_every_vector_but_those_that_score_it(pipeline, cli, tmp_path, name):
    bank, traces = Bank.load(pipeline.bank), TraceSet(shutil.copytree(pipeline.traces, tmp_path / "traces"))
    key = bank.questions["fit"][4]
    [number] = [at for at, trace in enumerate(traces) if loose_key(trace.question) == key]
    [cache] = [each for folder, each in ArrayCache.all_in(traces.folder).items() if folder.startswith("residuals")]
    cache[number] = cache[number] | {kind: cache[number][kind] + 9 for kind in ("firsts", "lasts")}
    assert cli("build", traces.folder, *pipeline.build, "--out", tmp_path / "bank").code == 0

    def unchanged(question):
        old, new = (each.blind_to(question).recipes[name].vectors for each in (bank, Bank.load(tmp_path / "bank")))
        return all(np.array_equal(old[vector], new[vector]) for vector in old)

    assert unchanged(key)
    assert not any(map(unchanged, [bank.questions["fit"][3], bank.questions["fit"][5], bank.questions["held_out"][0]]))


class FittedOnce(find_recipe("advance")):
    name, prefix = "once", "once."

    @classmethod
    def fit(cls, traces, replay):
        return super().fit(traces, replay)


def test_only_cross_fitted_recipes_take_prefixes_from_every_role(pipeline, cli, tmp_path):
    once, folder = f"{__name__}:FittedOnce", shutil.copytree(pipeline.bank, tmp_path / "bank")
    assert cli("build", pipeline.traces, *pipeline.build, "--recipe", once, "--out", folder).code == 0
    bank = Bank.load(folder)
    bank = replace(bank, settings=bank.settings | {"prefixes": 999})

    def roles(name):
        asked = {prefix.question_hash for prefix in hit_rate.replayable(find_recipe(name)(bank))}
        return {role for role, keys in bank.questions.items() if asked & set(keys)}

    assert roles("paper") == roles("advance") == {"fit", "development", "held_out"}
    assert roles(once) == {"held_out"}
    with pytest.raises(Unsupported):
        FittedOnce(bank.blind_to(bank.questions["fit"][0]))


def test_stored_readings_spare_a_replay_the_pooling_of_its_prefix_and_change_nothing(pipeline):
    bank, generator = Bank.load(pipeline.bank), SteeredGenerator.from_pretrained(pipeline.model)
    arms = tuple(Steering("advance", 0.3).arm(each) for each in ("greedy", "sophia"))
    prefixes = hit_rate.replayable(find_recipe("advance")(bank))

    def replayed(prefixes):
        results = generator.stream([tiny.replay(generator, bank, each, arms) for each in prefixes])
        return {(each.request, each.arm): each.generation for each in results}

    assert all(each.readings for each in prefixes)
    assert replayed(prefixes) == replayed([replace(each, readings=()) for each in prefixes])
