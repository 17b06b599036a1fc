from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import check_power
import made_up
import numpy as np
import pytest

from sophia_eval.store.identity import ModelId
from sophia_eval.store.records import Scores


def borrowing(run, condition, source, which=lambda answer: True):
    """The run with some of one condition's answers replaced by another's."""
    condition, source = ({"sophia": "paper", "random": "paper/random"}.get(name, name) for name in (condition, source))
    theirs = {answer.index: answer for answer in run.answers if answer.condition == source}
    swapped = [
        replace(theirs[answer.index], condition=condition)
        if answer.condition == condition and which(answer)
        else answer
        for answer in run.answers
    ]
    return replace(run, answers=tuple(swapped))


GOOD = replace(made_up.run(60), replays=())


@pytest.fixture
def check(cli, tmp_path):
    def run(run, baseline=GOOD, *options):
        run.save(tmp_path / "run")
        baseline.save(tmp_path / "baseline")
        return cli("check", tmp_path / "run", "--baseline", tmp_path / "baseline", *options)

    return run


def failures(result):
    return {line.split("|")[1].strip() for line in result.out.splitlines() if "| regression" in line}


def test_the_same_run_one_changed_answer_and_an_improvement_pass(check):
    assert check(GOOD).code == 0
    assert check(borrowing(GOOD, "sophia", "greedy", lambda answer: answer.index == 1)).code == 0
    assert check(GOOD, borrowing(GOOD, "sophia", "greedy")).code == 0


def test_lost_steering_fails_and_says_where(check, tmp_path):
    result = check(borrowing(GOOD, "sophia", "greedy"), GOOD, "--junit", tmp_path / "junit.xml")
    assert result.code == 1
    assert failures(result) == {
        f"{name}{kind}" for name in ("acc", "tokens", "truncated") for kind in ("", ": lead over random")
    }
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall("testcase/failure")) == 6


def test_it_fails_when_random_catches_up(check):
    assert failures(check(borrowing(GOOD, "random", "sophia"))) == {
        f"{name}: lead over random" for name in ("acc", "tokens", "truncated")
    }


def test_tolerances_can_be_set(check):
    worse = borrowing(GOOD, "sophia", "greedy", lambda answer: answer.index < 20)
    assert failures(check(worse, GOOD, "--tolerance", "tokens=0.3", "--tolerance", "acc=0.2")) == {"truncated"}
    assert "did you mean 'tokens'" in check(worse, GOOD, "--tolerance", "token=0.3").error


def test_hits_and_overruns_are_pooled_over_states(check):
    replays = tuple(
        replace(replay, question_hash=f"{copy}{replay.question_hash}")
        for copy in "abcd"
        for replay in made_up.run().replays
    )
    collapsed = tuple(
        replace(replay, hit=False, overran=True) if replay.condition == "paper" else replay for replay in replays
    )
    assert failures(check(replace(GOOD, replays=collapsed), replace(GOOD, replays=replays))) >= {"hit_rate", "overran"}


@pytest.mark.parametrize(
    "change",
    [{"max_tokens": 7}, {"quantize": "int8"}, {"questions": "other"}, {"samples": 2}],
)
def test_other_samples_are_not_comparable(check, change):
    assert check(replace(GOOD, setup=replace(GOOD.setup, **change))).code == 2


def test_a_rebuilt_bank_is_compared_on_its_answers_and_the_summary_says_so(check):
    rebuilt = made_up.run(60, arm={"bank": "other", "prefixes": "other"})
    result = check(rebuilt, made_up.run(60))
    assert (result.code, "hit_rate" in result.out) == (0, False)
    assert "paper differs in bank: 'b' against 'other'" in (said := " ".join(result.out.split()))
    assert "left out, since the prefixes differ" in said
    assert check(replace(rebuilt, answers=()), replace(made_up.run(60), answers=())).code == 2


def test_other_weights_are_compared_only_when_asked(check):
    tuned = made_up.run(60, model=ModelId("maker/tuned", "g"))
    assert "--other-weights" in check(tuned, GOOD).error
    assert "The setups differ in weights" in " ".join(check(tuned, GOOD, "--other-weights").out.split())
    longer = tuple(replace(each, generation=replace(each.generation, tokens=100)) for each in tuned.answers)
    assert "tokens" in failures(check(replace(tuned, answers=longer), GOOD, "--other-weights"))


def test_a_check_that_cannot_be_made_still_writes_its_junit_file(check, tmp_path):
    assert check(made_up.run(60, arm={"method": "finish"}), GOOD, "--junit", tmp_path / "junit.xml").code == 2
    assert "not comparable" in ElementTree.parse(tmp_path / "junit.xml").find("testcase/error").get("message")


def test_a_record_from_another_grader_still_guards_accuracy(cli, tmp_path):
    Scores.of(replace(GOOD, setup=replace(GOOD.setup, grader=1))).save(tmp_path / "baseline")
    replace(GOOD, answers=tuple(replace(answer, correct=False) for answer in GOOD.answers)).save(tmp_path / "run")
    result = cli("check", tmp_path / "run", "--baseline", tmp_path / "baseline")
    assert (result.code, "acc" in failures(result), "grader: 1 against" in " ".join(result.out.split())) == (
        1,
        True,
        True,
    )


def test_false_alarms_are_rare_even_when_every_response_changes():
    entry = Path(__file__).parents[2] / "leaderboards" / "SmolLM2-135M-Instruct" / "gsm8k"
    record, rng = Scores.load(entry), np.random.default_rng(0)
    assert sum(check_power.trial(record, "finish", 24, "noise", 1.0, rng)[0] for _ in range(200)) <= 10


def test_too_little_data_is_no_pass(check):
    assert check(made_up.run(8), made_up.run(8)).code == 3


def test_samples_of_a_few_questions_are_too_little_data(check):
    def sampled(cut_off):
        run = replace(made_up.run(4, samples=8), replays=())
        ending = {"ending": "budget", "tokens": 100} if cut_off else {"ending": "end"}
        answers = (
            replace(each, sample=turn, generation=replace(each.generation, **ending))
            for each in run.answers
            for turn in range(8)
        )
        return replace(run, answers=tuple(answers))

    assert check(sampled(cut_off=True), sampled(cut_off=False)).code == 3


def test_a_run_that_has_lost_its_hit_rate_does_not_pass(check):
    assert "has lost it" in check(GOOD, made_up.run(60)).error


def test_it_says_which_setting_changed(check):
    assert "alpha: 0.05 against 0.1" in " ".join(check(made_up.run(60, arm={"alpha": 0.1})).out.split())
