"""The paper's grid, on tiny random models of its three architectures."""

import json
import shlex

import pytest
import tiny

from sophia_eval.bank.presets import PAPER_EMBEDDER, preset
from sophia_eval.pipeline import grid
from sophia_eval.report.leaderboard import read_entries
from sophia_eval.store.runs import Run

# Architecture, thinking delimiters, whether the template opens the thinking, and a share of the datasets.
STAND_INS = {
    "qwen3-4b": ("qwen3", ("<think>", "</think>"), True, ["gsm8k", "aqua"]),
    "gemma-4": ("gemma4", ("<|channel>", "<channel|>"), True, ["logiqa"]),
    "qwen3-32b": ("qwen3", ("<think>", "</think>"), False, ["math"]),
}
COLUMNS = {
    "gsm8k": lambda text: {"question": text, "answer": "#### 4"},
    "aqua": lambda text: {"question": text, "options": ["A)4", "B)5"], "correct": "A"},
    "logiqa": lambda text: {"context": text, "query": "Which?", "options": ["4", "5"], "correct_option": 0},
    "math": lambda text: {"problem": text, "answer": "4"},
}


@pytest.fixture
def benchmarks(tmp_path):
    for dataset, row in COLUMNS.items():
        (tmp_path / "data" / dataset).mkdir(parents=True)
        for split in ("train", "test"):
            rows = [json.dumps(row(f"{split} {number * 7919}?")) for number in range(60)]
            (tmp_path / "data" / dataset / f"{split}.jsonl").write_text("\n".join(rows))
    return tmp_path / "data"


def test_the_default_is_the_papers_grid_with_its_settings(cli, tmp_path):
    lines = [shlex.split(line) for line in cli("grid", "--out", tmp_path / "grid", "--dry-run").out.splitlines()]
    assert len({(words[3], words[5]) for words in lines if words[1] == "run"}) == 12
    assert [(preset(model).alpha, preset(model).embedder) for model in grid.MODELS] == [
        (alpha, PAPER_EMBEDDER) for alpha in (0.05, 0.025, 0.05)
    ]
    assert not (tmp_path / "grid").exists()


@pytest.mark.parametrize(("kind", "delimiters", "opened", "datasets"), STAND_INS.values(), ids=STAND_INS)
def test_a_models_cells_reach_the_leaderboard(cli, benchmarks, tmp_path, kind, delimiters, opened, datasets):
    words = tiny.tokenizer(delimiters, tiny.TEMPLATE + delimiters[0] * opened)
    command = (
        *("grid", "--model", tiny.save(tiny.model(kind, 0, words), tmp_path / "model")),
        *("--embedder", tiny.save(tiny.model("qwen3", seed=9), tmp_path / "embedder")),
        *(word for dataset in datasets for word in ("--dataset", dataset)),
        *("--data-dir", benchmarks, "--traces", 60, "--limit", 2, "--max-tokens", 80, "--out", tmp_path / "out"),
    )
    stopped = cli(*command)  # 60 traces leave too few development responses to calibrate on
    assert stopped.code == 2 and "--alpha" in stopped.error
    result = cli(*command, "--alpha", 0.05)
    assert result.code == 0, result.error
    entries = read_entries(tmp_path / "out" / "leaderboard")
    assert set(entries) == {f"model/{dataset}-paper" for dataset in datasets}
    assert all(len(scores.answers) == 8 for scores in entries.values())
    assert any(scores.replays for scores in entries.values())
    assert any(answer.steered_tokens for scores in entries.values() for answer in scores.answers)
    assert Run.load(tmp_path / "out" / "model" / datasets[0] / "paper").answers[0].generation.thinking == opened
