"""What each command does. Each imports its own needs, so that `--help` and `report` never wait for torch."""

import sys
from argparse import Namespace
from dataclasses import fields
from typing import Any, TypeVar

from sophia_eval.bank.presets import DEMO_MODEL
from sophia_eval.errors import SophiaError
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.questions import Columns
from sophia_eval.reasoning.thinking import complete
from sophia_eval.steering.conditions import BASELINES, CONDITIONS
from sophia_eval.store import files
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run
from sophia_eval.store.traces import TraceSet

T = TypeVar("T")


def _take(kind: type[T], arguments: Namespace, **others: Any) -> T:
    """A settings object, from the arguments of the same names."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in vars(arguments).items() if name in names} | others)


def _summarise(traces: TraceSet) -> None:
    marks = [(trace.correct is not None, bool(trace.correct), trace.truncated) for trace in traces]
    graded, correct, cut_off = map(sum, zip(*marks, strict=True))
    print(f"{len(traces)} traces in {traces.folder}: {correct} of {graded} correct, {cut_off} cut off")


def _print_tables(*runs: Run) -> None:
    from sophia_eval.report.formats import FORMATS

    print(FORMATS["markdown"]([Scores.of(run) for run in runs]))


def demo(arguments: Namespace) -> None:
    """Run four conditions on the synthetic starter questions with a small model, and print the tables."""
    from sophia_eval.engine.generator import Steering
    from sophia_eval.pipeline.run import Plan, run

    plans = [
        Plan(DEMO_MODEL, "starter", steering=Steering(recipe), limit=12, prefixes=count)
        for recipe, count in (("paper", 3), ("finish", 12))
    ]
    _print_tables(*(run(plan, arguments.out / plan.steering.recipe, arguments.overwrite) for plan in plans))


def collect(arguments: Namespace) -> None:
    """Generate greedy traces, grade them and cache them."""
    from sophia_eval.bank.store import Bank
    from sophia_eval.engine.load import LoadOptions
    from sophia_eval.pipeline.collect import collect, questions_to_fit

    benchmark, bank = find_benchmark(arguments.dataset), arguments.questions_of and Bank.load(arguments.questions_of)
    problems = questions_to_fit(benchmark, arguments.data_dir, arguments.questions, Columns.of(vars(arguments)), bank)
    traces = collect(
        arguments.model,
        _take(LoadOptions, arguments),
        problems,
        arguments.out,
        max_tokens=arguments.max_tokens or benchmark.budget,
        limit=None if bank else arguments.limit,
        layers=arguments.layers,
        batch_size=arguments.batch_size,
        overwrite=arguments.overwrite,
    )
    if traces:
        _summarise(traces)


def import_(arguments: Namespace) -> None:
    """Grade and cache traces that were made elsewhere."""
    from sophia_eval.pipeline.importing import import_traces

    given = arguments.think_start_token, arguments.think_end_token
    delimiters, columns = complete(*given) if any(given) else None, Columns.of(vars(arguments))
    _summarise(
        import_traces(arguments.file, arguments.dataset, arguments.out, columns, delimiters, arguments.overwrite)
    )


def build(arguments: Namespace) -> None:
    """Fit states and vectors on cached traces, choose held-out prefixes, and calibrate alpha."""
    from sophia_eval.bank.recipes import BUILT_BY_DEFAULT
    from sophia_eval.engine.load import LoadOptions
    from sophia_eval.pipeline.build import BuildSettings, build, describe

    settings = _take(BuildSettings, arguments, recipes=tuple(arguments.recipe or BUILT_BY_DEFAULT))
    options = _take(LoadOptions, arguments)
    bank = build(arguments.traces, arguments.out, settings, options, arguments.batch_size, arguments.overwrite)
    print(describe(bank, settings.recipes))


def run(arguments: Namespace) -> None:
    """Answer the questions and replay the prefixes under every condition, and print the tables."""
    from sophia_eval.engine.generator import Steering
    from sophia_eval.engine.load import LoadOptions
    from sophia_eval.pipeline.run import Plan, run

    wanted = () if arguments.baselines is None else arguments.baselines or BASELINES
    conditions = CONDITIONS + tuple(name for name in BASELINES if name in wanted)
    steering, options = _take(Steering, arguments), _take(LoadOptions, arguments)
    plan = _take(
        Plan, arguments, steering=steering, options=options, columns=Columns.of(vars(arguments)), conditions=conditions
    )
    _print_tables(run(plan, arguments.out, arguments.overwrite))


def report(arguments: Namespace) -> None:
    """Print the accuracy, token and hit-rate tables of stored runs."""
    from sophia_eval.report.formats import FORMATS

    text = FORMATS[arguments.format]([Scores.load(folder) for folder in arguments.runs]).encode(errors="replace")
    if arguments.out:
        files.write_bytes(arguments.out, text)
    else:
        sys.stdout.buffer.write(text)


def record(arguments: Namespace) -> None:
    """Store a run's scores without its text, as a leaderboard's entry or a baseline for check."""
    Scores.load(arguments.run).save(arguments.out, arguments.overwrite)


def regrade(arguments: Namespace) -> None:
    """Mark a stored run's responses with this release's grader, without decoding, and store it as a new run."""
    old = Run.load(arguments.run)
    new = old.regraded()
    files.require_empty(arguments.out)
    new.save(arguments.out)
    changed = sum(before.correct != after.correct for before, after in zip(old.answers, new.answers, strict=True))
    print(f"grader {old.settings.grader} to {new.settings.grader}: {changed} of {len(new.answers)} verdicts changed")


def leaderboard(arguments: Namespace) -> None:
    """Generate the pages and the figure of a folder of records."""
    from sophia_eval.report.leaderboard import PAGE, write_leaderboard

    print(f"{arguments.folder / PAGE}, entries: {write_leaderboard(arguments.folder)}")


def check(arguments: Namespace) -> int:
    """Compare a run with a baseline. Exit 0: pass, 1: regression, 2: not comparable, 3: too little data."""
    from sophia_eval.report import regression

    try:
        run, baseline = (Scores.load(folder, regrade=True) for folder in (arguments.run, arguments.baseline))
        findings = regression.compare(run, baseline, dict(arguments.tolerance))
    except SophiaError as error:
        if arguments.junit:
            files.write_bytes(arguments.junit, regression.junit_error(str(error)))
        raise
    print(regression.summary(findings, (run.settings.grader, baseline.settings.grader)))
    if arguments.junit:
        files.write_bytes(arguments.junit, regression.junit(findings))
    return regression.outcome(findings)[1]


def analyze(arguments: Namespace) -> None:
    """Write the paper's analysis of some traces as a page, as JSON and as figures."""
    from sophia_eval.engine.load import LoadOptions
    from sophia_eval.pipeline.analyze import AnalysisSettings, analyze

    settings, options = _take(AnalysisSettings, arguments), _take(LoadOptions, arguments)
    found = analyze(arguments.traces, arguments.out, settings, options, arguments.overwrite)
    print(f"{found['traces']} traces, {found['windowed']} of them read in windows: {arguments.out / 'index.html'}")


def export(arguments: Namespace) -> None:
    """Write one of a bank's vectors as a GGUF control vector."""
    from sophia_eval.bank.export import export
    from sophia_eval.bank.store import Bank

    export(Bank.load(arguments.bank), arguments.vector, arguments.out, arguments.overwrite)
