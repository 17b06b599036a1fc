"""The paper's grid of models and datasets, as the commands that measure it."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from sophia_eval.errors import SophiaError
from sophia_eval.problems.benchmark import BENCHMARKS

MODELS = ("Qwen/Qwen3-4B-Thinking-2507", "google/gemma-4-E2B-it", "Qwen/Qwen3-32B")
DATASETS = tuple(name for name, benchmark in BENCHMARKS.items() if benchmark.paper_traces)


def commands(arguments: Namespace) -> Iterator[list[str]]:
    """Each resumes, so the grid does. The leaderboard grows as runs end. A shard takes whole cells of the grid."""
    models, board = arguments.model or MODELS, arguments.out / "leaderboard"
    sources = [("dataset", name, name) for name in arguments.dataset or (() if arguments.task else DATASETS)]
    sources += [("task", task, f"task-{Path(task).stem}") for task in arguments.task or ()]
    if len({Path(model).name for model in models}) < len(models) or len({each[2] for each in sources}) < len(sources):
        raise SophiaError("two models or tasks have the same last name, and would share a folder: give each an --out")
    names = ("device", "dtype", "quantize", "batch_size", "engine_args")
    loading = _options(**{name: getattr(arguments, name) for name in names}) + ["--parallelize"] * arguments.parallelize
    loading += _options(engine=None if arguments.engine == "native" else arguments.engine)
    cells = list(product(models, sources))
    for model, (kind, source, name) in arguments.shard.of(cells) if arguments.shard else cells:
        cell = arguments.out / Path(model).name / name
        traces, recipes = cell / "traces", arguments.recipe or ("paper",)
        task = _options(task=source) if kind == "task" else []
        asked = _options(model=model, **{kind: source}, data_dir=arguments.data_dir, max_tokens=arguments.max_tokens)
        count = arguments.traces or (None if task else BENCHMARKS[source].paper_traces)
        yield ["collect", *asked, *_options(limit=count, out=traces), *loading]
        banks = {recipe: cell / ("bank-seal" if recipe == "seal" else "bank") for recipe in recipes}  # on its own layer
        for bank in dict.fromkeys(banks.values()):
            fitted = _options(recipe="seal" if bank.name == "bank-seal" else None, embedder=arguments.embedder)
            yield ["build", str(traces), *task, *_options(model=model), *fitted, *_options(out=bank), *loading]
        for recipe, bank in banks.items():
            run, entry = cell / recipe, board / Path(model).name / f"{name}-{recipe}"
            steering = _options(bank=bank, embedder=arguments.embedder, recipe=recipe, traces=traces)
            yield ["run", *asked, *steering, *_options(limit=arguments.limit, alpha=arguments.alpha, out=run), *loading]
            yield ["record", str(run), *_options(out=entry)]
            yield ["leaderboard", str(board)]


def _options(**values: object) -> list[str]:
    given = {f"--{name.replace('_', '-')}": str(value) for name, value in values.items() if value is not None}
    return [word for pair in given.items() for word in pair]
