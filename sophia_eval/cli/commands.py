"""What each command does. Each imports its own needs, so that `--help` and `report` never wait for torch."""

import json
import sys
from argparse import Namespace
from dataclasses import fields
from functools import cache
from typing import Any, TypeVar

from sophia_eval.bank.presets import DEMO_MODEL
from sophia_eval.bank.shelf import Shelf
from sophia_eval.cli.arms import chosen_arms
from sophia_eval.errors import SophiaError, first_line
from sophia_eval.problems.benchmark import BENCHMARKS, Benchmark, Decoding, find_benchmark
from sophia_eval.problems.files.columns import Columns
from sophia_eval.problems.questions import shuffled
from sophia_eval.reasoning.thinking import complete
from sophia_eval.steering.arms import CONDITIONS, Arm
from sophia_eval.store import files, launches, runs
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run
from sophia_eval.store.traces import TraceSet

T = TypeVar("T")

_AFTER_THE_DEMO = """\
This model is hardly ever right. Next, shorten a real thinking model's responses. That downloads
6 GB, and int8 needs an x86 CPU:

    sophia-eval run --model HuggingFaceTB/SmolLM3-3B --dataset gsm8k --recipe advance \\
        --conditions sophia --quantize int8 --limit 4 --prefixes 0 --out out/thinking"""


def _take(kind: type[T], arguments: Namespace, **others: Any) -> T:
    """A settings object, from the arguments of the same names."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in vars(arguments).items() if name in names} | others)


def _summarise(traces: TraceSet) -> None:
    marks = [(trace.correct is not None, bool(trace.correct), trace.truncated) for trace in traces]
    graded, correct, cut_off = map(sum, zip(*marks, strict=True))
    print(f"{len(traces)} traces in {traces.folder}: {correct} of {graded} correct, {cut_off} cut off")


def _pairs(text: str | None) -> dict[str, Any]:
    """`name=value,...`, or JSON, as lm-eval reads it."""
    if not text:
        return {}
    from lm_eval.utils import simple_parse_args_string

    try:
        return json.loads(text) if text.lstrip().startswith("{") else simple_parse_args_string(text)
    except ValueError as error:
        raise SophiaError(f"cannot read {text!r} ({first_line(error)}): write name=value,name=value") from error


def _decoding(text: str | None) -> Decoding:
    if not text:
        return Decoding()
    from sophia_eval.harness.arguments import parse_request

    return parse_request(_pairs(text))


def _load_options(arguments: Namespace) -> Any:
    from sophia_eval.engine.load import LoadOptions

    return _take(LoadOptions, arguments, engine_args=_pairs(getattr(arguments, "engine_args", None)))


def _task(arguments: Namespace) -> Benchmark | None:
    given = arguments.num_fewshot, arguments.system_instruction, arguments.metric, arguments.enable_thinking
    if arguments.task is None:
        if any(each is not None for each in given):
            raise SophiaError(
                "--num-fewshot, --system-instruction, --metric and --enable-thinking are for a task: pass --task"
            )
        return None
    from sophia_eval.harness.benchmark import open_task

    return open_task(arguments.task, *given)


def _benchmark(arguments: Namespace) -> Benchmark:
    if (arguments.dataset is None) == (arguments.task is None):
        raise SophiaError("say which questions to use, with one of --dataset and --task")
    return _task(arguments) or find_benchmark(arguments.dataset)


def demo(arguments: Namespace) -> None:
    """Steer a small model out of its loops on synthetic questions, and show one of them."""
    from sophia_eval.engine.load import LoadOptions
    from sophia_eval.pipeline.plan import Plan
    from sophia_eval.pipeline.run import run
    from sophia_eval.report import example, formats

    benchmark, arms = find_benchmark("starter"), [Arm("finish", each) for each in CONDITIONS]
    plan = Plan(benchmark, benchmark.problems("test")[:32], arms, Shelf(None, DEMO_MODEL)["starter"], prefixes=0)
    if made := run(plan, DEMO_MODEL, LoadOptions(), arguments.out / "run", overwrite=arguments.overwrite):
        scores, page = Scores.of(made), arguments.out / "report.html"
        files.write_bytes(page, formats.text([scores], "html").encode())
        print(f"{example.story(scores)}\nEvery response, and all tables: {page}\n\n{_AFTER_THE_DEMO}")


def collect(arguments: Namespace) -> None:
    """Generate greedy traces, grade them and cache them."""
    from sophia_eval.bank.store import Bank
    from sophia_eval.pipeline.collect import collect, questions_to_fit

    benchmark, bank = _benchmark(arguments), arguments.questions_of and Bank.load(arguments.questions_of)
    problems = questions_to_fit(benchmark, arguments.data_dir, arguments.questions, Columns.of(vars(arguments)), bank)
    traces = collect(
        arguments.model,
        _load_options(arguments),
        benchmark,
        problems,
        arguments.out,
        public=benchmark.is_public(arguments.data_dir),
        max_tokens=arguments.max_tokens,
        shard=arguments.shard,
        limit=None if bank else arguments.limit,
        layers=arguments.layers,
        batch_size=arguments.batch_size,
        overwrite=arguments.overwrite,
    )
    if traces:
        _summarise(traces)


def import_(arguments: Namespace) -> None:
    """Grade responses that were made elsewhere, and keep them as traces, or with --method as a run."""
    from sophia_eval.pipeline import importing, outside

    given = arguments.think_start_token, arguments.think_end_token
    delimiters, columns = complete(*given) if any(given) else None, Columns.of(vars(arguments))
    if bool(arguments.method) != bool(arguments.model):
        raise SophiaError("a run needs both --method and --model: give both, or neither to import traces")
    if not arguments.method:
        _summarise(
            importing.import_traces(
                arguments.file, arguments.dataset, arguments.out, columns, delimiters, arguments.overwrite
            )
        )
        return
    from sophia_eval.report import formats

    @cache
    def tokenizer() -> Any:
        from sophia_eval.engine.load import LoadOptions, load_tokenizer

        return load_tokenizer(arguments.model, LoadOptions())

    made = outside.import_run(
        *(arguments.file, find_benchmark(arguments.dataset), _take(outside.Source, arguments), columns, delimiters),
        count=lambda text: len(tokenizer().encode(text)),
        out=arguments.out,
        overwrite=arguments.overwrite,
    )
    print(formats.text([Scores.of(made)], "markdown"))


def build(arguments: Namespace) -> None:
    """Fit states and vectors on cached traces, choose held-out prefixes, and calibrate alpha."""
    from sophia_eval.bank.recipes import BUILT_BY_DEFAULT
    from sophia_eval.pipeline.build import BuildSettings, build, describe

    traces = TraceSet(arguments.traces, task=_task(arguments))
    settings = _take(BuildSettings, arguments, recipes=tuple(arguments.recipe or BUILT_BY_DEFAULT))
    options = _load_options(arguments)
    bank = build(traces, arguments.out, settings, options, arguments.batch_size, arguments.overwrite)
    print(describe(bank, settings.recipes))


def run(arguments: Namespace) -> None:
    """Answer the questions and replay the prefixes under every condition, and print the tables."""
    from sophia_eval.pipeline.plan import Plan
    from sophia_eval.pipeline.run import run
    from sophia_eval.report import formats

    benchmark, decoding = _benchmark(arguments), _decoding(arguments.gen_kwargs)
    arms, bank = chosen_arms(arguments, benchmark)
    sources = arguments.data_dir, arguments.questions, Columns.of(vars(arguments))
    problems = [] if arguments.limit == 0 else benchmark.problems("test", *sources)
    plan = _take(
        Plan,
        arguments,
        benchmark=benchmark,
        problems=shuffled(problems, arguments.shuffle)[: arguments.limit],
        arms=arms,
        bank=bank,
        decoding=Decoding(arguments.max_tokens).over(decoding),
        cue=arguments.answer_cue,
    )
    how = {name: getattr(arguments, name) for name in ("shard", "batch_size", "overwrite")}
    made = run(plan, arguments.model, _load_options(arguments), arguments.out, **how)
    if made and made.shard:
        print(f"Shard {made.shard} is in {arguments.out}. When all are done, join them with `sophia-eval merge`.")
    elif made:  # under a launcher, only the first process has it
        print(formats.text([Scores.of(made)], "markdown"))


def merge(arguments: Namespace) -> None:
    """Join the shards of a run, of a record or of a set of traces."""
    from sophia_eval.pipeline.merge import merge

    print(f"{arguments.out}: {merge(arguments.parts, arguments.out, arguments.overwrite)}")


def report(arguments: Namespace) -> None:
    """Print the findings and the tables of stored runs, or draw a figure of them."""
    from sophia_eval.report import formats

    found = launches.load_all(arguments.runs)
    if arguments.plot:
        made = formats.figure(found, arguments.plot, arguments.out.suffix[1:] if arguments.out else "", arguments.by)
    else:
        made = formats.text(found, arguments.format, arguments.compare, arguments.by).encode(errors="replace")
    if arguments.out:
        files.write_output(arguments.out, made)
    else:
        sys.stdout.buffer.write(made)


def record(arguments: Namespace) -> None:
    """Store a run's scores without its text, as a leaderboard's entry or a baseline for check."""
    ours = (arguments.run / runs.RESULTS).exists()
    scores = Scores.load(arguments.run, part=True) if ours else launches.load_one(arguments.run, arguments.dataset)
    scores.save(arguments.out, arguments.overwrite)


def regrade(arguments: Namespace) -> None:
    """Mark a stored run's responses with this release's grader, without decoding, and store it as a new run."""
    old = Run.load(arguments.run)
    if old.setup.dataset not in BENCHMARKS:
        raise SophiaError(f"{old.setup.dataset} was marked by its own task: repeat the run to mark it again")
    new = old.regraded()
    files.require_empty(arguments.out)
    new.save(arguments.out)
    changed = sum(before.correct != after.correct for before, after in zip(old.answers, new.answers, strict=True))
    print(f"grader {old.setup.grader} to {new.setup.grader}: {changed} of {len(new.answers)} verdicts changed")


def leaderboard(arguments: Namespace) -> None:
    """Generate the pages and the figure of a folder of records."""
    from sophia_eval.report.leaderboard import PAGE, write_leaderboard

    print(f"{arguments.folder / PAGE}, entries: {write_leaderboard(arguments.folder)}")


def check(arguments: Namespace) -> int:
    """Compare a run with a baseline. Exit 0: pass, 1: regression, 2: not comparable, 3: too little data."""
    from sophia_eval.report import regression

    try:
        run, baseline = (
            launches.load_one(folder, arguments.dataset, regrade=True) for folder in (arguments.run, arguments.baseline)
        )
        found = regression.compare(run, baseline, dict(arguments.tolerance), arguments.other_weights)
    except SophiaError as error:
        if arguments.junit:
            files.write_output(arguments.junit, regression.junit_error(str(error)))
        raise
    print(regression.summary(found))
    if arguments.junit:
        files.write_output(arguments.junit, regression.junit(found))
    return found.outcome[1]


def analyze(arguments: Namespace) -> None:
    """Write the paper's analysis of some traces as a page, as JSON and as figures."""
    from sophia_eval.pipeline.analyze import AnalysisSettings, analyze

    settings, options = _take(AnalysisSettings, arguments), _load_options(arguments)
    found = analyze(arguments.traces, arguments.out, settings, options, arguments.overwrite)
    print(f"{found['traces']} traces, {found['windowed']} of them read in windows: {arguments.out / 'index.html'}")


def export(arguments: Namespace) -> None:
    """Write one of a bank's vectors as a GGUF control vector."""
    from sophia_eval.bank.control_vectors import export
    from sophia_eval.bank.store import Bank

    export(Bank.load(arguments.bank), arguments.vector, arguments.out, arguments.overwrite)
