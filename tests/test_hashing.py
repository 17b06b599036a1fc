import hashlib
import json
from dataclasses import asdict

from hypothesis import given
from hypothesis import strategies as some

from sophia_eval.hashing import digest
from sophia_eval.reasoning.generation import Step

VALUES = some.recursive(
    some.none() | some.integers() | some.floats() | some.text(),
    lambda inner: some.lists(inner) | some.dictionaries(some.text(), inner) | some.dictionaries(some.integers(), inner),
    max_leaves=12,
)


@given(some.lists(VALUES, max_size=3))
def test_a_digest_is_that_of_the_whole_json_as_stored_files_have_it(parts):
    assert digest(*parts) == hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def test_a_step_counts_as_its_fields():
    assert digest([Step(0, 4, 2)]) == digest([asdict(Step(0, 4, 2))])
