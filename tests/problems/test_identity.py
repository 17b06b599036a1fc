import pytest

from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.identity import KeySet, loose_key, question_hash, stem_of

QUESTION = "Which one is 2.5 - 1?\nA) 1.5\nB) none of them"


@pytest.mark.parametrize(
    ("other", "same", "leaks"),
    [
        ("which  one is 2.5 - 1?\nA) 1.5\nB) None of them", True, True),
        ("Which one is 2. 5 - 1 ?.\n\nOptions: (A) none of them. (B) 1.5.", False, True),
        ("Which one is 2.5 - 1?", False, True),
        ("Which one is 2.5 - 1?\nA) 1.5\nB) 3", False, False),
        ("Which one is 2.5 + 1?\nA) 1.5\nB) none of them", False, False),
        ("Which one is 25 - 1?\nA) 1.5\nB) none of them", False, False),
    ],
)
def test_identity_is_the_whole_text_and_leakage_is_looser(other, same, leaks):
    assert (question_hash(other) == question_hash(QUESTION)) == same
    assert (
        (loose_key(other) in KeySet({loose_key(QUESTION)}))
        == (loose_key(QUESTION) in KeySet({loose_key(other)}))
        == leaks
    )


@pytest.mark.parametrize("split", ["validation", "test"])
def test_keys_survive_the_hubs_wording(data_dir, split):
    ours, theirs = (
        [loose_key(each.question) for each in find_benchmark("logiqa").problems(split, folder)]
        for folder in (data_dir, data_dir / "hub-like")
    )
    assert list(map(stem_of, ours)) == list(map(stem_of, theirs))
    assert sum(one == other for one, other in zip(ours, theirs, strict=True)) > 580  # the others have damaged options


def test_starter_is_stable_and_its_splits_are_apart():
    train, test = (
        [problem.hash for problem in find_benchmark("starter").problems(split)] for split in ("train", "test")
    )
    assert (len(set(train)), len(set(test)), set(train) & set(test)) == (2000, 500, set())
    assert test[2] == "627c7e56fcfb14fc"  # as in the runs that release 0.1.0 stored
