"""The paper's grid of models and datasets, as the commands that measure it."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from sophia_eval.errors import SophiaError
from sophia_eval.problems.benchmark import BENCHMARKS

MODELS = ("Qwen/Qwen3-4B-Thinking-2507", "google/gemma-4-E2B-it", "Qwen/Qwen3-32B")
DATASETS = tuple(name for name, benchmark in BENCHMARKS.items() if benchmark.paper_traces)


def commands(arguments: Namespace) -> Iterator[list[str]]:
    """Each resumes, so the grid does. The leaderboard grows as runs end."""
    models, board = arguments.model or MODELS, arguments.out / "leaderboard"
    if len({Path(model).name for model in models}) < len(models):
        raise SophiaError("two models have the same last name, and would share a folder: give each its own --out")
    loading = _options(
        device=arguments.device, dtype=arguments.dtype, quantize=arguments.quantize, batch_size=arguments.batch_size
    )
    loading += ["--parallelize"] * arguments.parallelize
    for model in models:
        for dataset in arguments.dataset or DATASETS:
            cell = arguments.out / Path(model).name / dataset
            traces, bank = cell / "traces", cell / "bank"
            asked = _options(model=model, dataset=dataset, data_dir=arguments.data_dir, max_tokens=arguments.max_tokens)
            yield [
                "collect",
                *asked,
                *_options(limit=arguments.traces or BENCHMARKS[dataset].paper_traces, out=traces),
                *loading,
            ]
            yield ["build", str(traces), *_options(model=model, embedder=arguments.embedder, out=bank), *loading]
            for recipe in arguments.recipe or ("paper",):
                run, entry = cell / recipe, board / Path(model).name / f"{dataset}-{recipe}"
                steering = _options(bank=bank, embedder=arguments.embedder, recipe=recipe, limit=arguments.limit)
                yield ["run", *asked, *steering, *_options(alpha=arguments.alpha, out=run), *loading]
                yield ["record", str(run), *_options(out=entry)]
                yield ["leaderboard", str(board)]


def _options(**values: object) -> list[str]:
    given = {f"--{name.replace('_', '-')}": str(value) for name, value in values.items() if value is not None}
    return [word for pair in given.items() for word in pair]
