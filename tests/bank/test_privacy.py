"""A bank holds no text from a user's own files unless they ask for it."""

import json
from types import SimpleNamespace

import pytest

from sophia_eval.bank.store import Bank
from sophia_eval.store.runs import Run
from sophia_eval.store.traces import TraceSet


@pytest.fixture(scope="module", params=["collect", "import"])
def private(request, pipeline, cli, tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    rows = [
        {"question": f"Secret {n}?", "answer": 1, "response": trace.response}
        for n, trace in enumerate(TraceSet(pipeline.traces))
    ]
    (root / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    making = [*pipeline.collect, "--questions"] if request.param == "collect" else ["import", "--dataset", "starter"]
    assert cli(*making, root / "own.jsonl", "--out", root / "traces").code == 0

    def build(name, *flags):
        return cli("build", root / "traces", *pipeline.build, "--recipe", "paper", *flags, "--out", root / name).out

    def run(name, *flags):
        out = root / f"run-{name}-{len(flags)}"
        result = cli(*pipeline.evaluate, "--bank", root / name, "--limit", 1, *flags, "--out", out, "--overwrite")
        return result.error if result.code else Run.load(out).replays

    return SimpleNamespace(root=root, said=[build("closed"), build("open", "--include-text")], run=run)


def test_by_default_it_holds_neither_questions_nor_responses(private):
    assert b"Secret" not in (private.root / "closed" / "bank.json").read_bytes()
    assert b"Secret" in (private.root / "open" / "bank.json").read_bytes()
    held_out = Bank.load(private.root / "closed").held_out
    assert held_out
    assert not any(each.tokens for each in held_out)
    assert "holds no text" in private.said[0]
    assert "holds the text" in private.said[1]


def test_its_owner_gets_the_same_hit_rate_from_the_traces(private, pipeline):
    assert private.run("closed") == ()
    assert "pass traces= or --traces" in private.run("closed", "--prefixes", 2)
    assert "not built from the traces in" in private.run("closed", "--traces", pipeline.traces)
    assert private.run("closed", "--traces", private.root / "traces") == private.run("open") != ()
