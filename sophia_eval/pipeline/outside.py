"""`import --method`: responses from another system, as a run that can stand beside ours."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sophia_eval import grading
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.pipeline.importing import Entry, read_entries
from sophia_eval.problems.benchmark import Benchmark
from sophia_eval.problems.files.columns import Columns
from sophia_eval.problems.identity import loose_key
from sophia_eval.problems.questions import FILE_SPLIT, Problem, QuestionIndex, commonest_gold
from sophia_eval.reasoning.generation import Generation, Step
from sophia_eval.reasoning.steps import StepRules, repeats, segment
from sophia_eval.reasoning.thinking import Delimiters, answer_start
from sophia_eval.store import files, runs
from sophia_eval.store.arms import StoredArm, names
from sophia_eval.store.identity import ModelId, public_name
from sophia_eval.store.runs import Answer, Run, Setup


@dataclass(frozen=True)
class Source:
    """What the user says of the responses."""

    model: str
    method: str
    about: str | None = None  # a sentence on the method
    name: str | None = None  # of the questions
    data_dir: str | None = None


def import_run(
    path: Path,
    benchmark: Benchmark,
    source: Source,
    columns: Columns,
    delimiters: Delimiters | None,
    count: Callable[[str], int],
    out: Path,
    overwrite: bool = False,
) -> Run:
    """`count` gives a text's tokens, for a file that does not. Several responses to one question are its samples."""
    entries, delimiters, _ = read_entries(path, benchmark.name, columns, delimiters, with_tokens=True)
    rows = list(entries())
    if len(models := {each.model for each in rows}) > 1:
        raise SophiaError(f"{path} holds responses of {len(models)} models: import each one's rows by themselves")
    arm = StoredArm(
        source.method,
        source.method,
        fitted=digest([each.response for each in rows]),
        about=source.about or "",
        outside=True,
    )
    [name], turns, answers = names([arm]), Counter[str](), []
    problems = list(_problems(rows, benchmark, source.data_dir))
    for entry, problem in zip(rows, problems, strict=True):
        made = _generation(entry, delimiters, count)
        answers.append(Answer.marked(name, problem, made, benchmark, turns[problem.hash]))
        turns[problem.hash] += 1
    if len(set(turns.values())) > 1:
        most, fewest = turns.most_common()[0], turns.most_common()[-1]
        place = rows[[each.hash for each in problems].index(fewest[0])].place
        raise SophiaError(
            f"{place} has {fewest[1]} responses to its question, and others have {most[1]}: give all as many"
        )
    answers.sort(key=lambda each: (each.split, each.index, each.sample))
    setup = Setup(
        model=ModelId(public_name(source.model), ""),
        dtype="",
        dataset=benchmark.name,
        questions=digest([(each.question, each.gold) for each in answers if not each.sample]),
        prompt="",
        max_tokens=max(each.generation.tokens for each in answers),
        delimiters=delimiters,
        samples=max(turns.values()),
        grader=grading.VERSION,
        name=source.name or "",
        commonest_gold=commonest_gold(problems),
    )
    run = Run(setup, {name: arm}, None, {"hardware": "elsewhere"}, tuple(answers), ())
    with files.locked(out):
        if not (out / runs.SETTINGS).exists():
            files.require_empty(out)
        elif not overwrite and Run.load(out) != run:
            raise files.occupied(out, "it holds another run")
        run.save(out)
    return run


def _problems(rows: list[Entry], benchmark: Benchmark, data_dir: str | None) -> Iterator[Problem]:
    """A question of the benchmark's test split is taken in that form, so that it pairs however it was laid out."""
    published: list[Problem] = []
    with suppress(*[SophiaError] * all(each.gold is not None for each in rows)):  # it can do without the split
        published = benchmark.problems("test", data_dir)
    index, own = QuestionIndex(published, lambda each: loose_key(each.question)), dict[str, Problem]()
    for number, entry in enumerate(rows):
        asked = entry.question.removesuffix(benchmark.prompt(""))
        ends = (asked[start.end() :] for start in re.finditer(r"^|\n", asked))  # a system message may stand before it
        if found := next(filter(None, map(index.find, map(loose_key, ends))), None):
            if entry.gold is not None and not benchmark.mark(f"\\boxed{{{entry.gold}}}", found):
                raise SophiaError(
                    f"{entry.place} has the gold {entry.gold!r}, and {benchmark.name} has {found.gold!r}: mend the row"
                )
            yield found
        elif entry.gold is None:
            raise SophiaError(f"{entry.place} is no question of {benchmark.name}, and has no gold answer: give it one")
        else:
            problem = Problem(benchmark.name, FILE_SPLIT, number, asked, entry.gold, labels=entry.labels)
            yield own.setdefault(problem.hash, replace(problem, index=len(own)))


def _generation(entry: Entry, delimiters: Delimiters | None, count: Callable[[str], int]) -> Generation:
    """Its tokens include the end-of-text token, as ours do. A step's share of them goes by its length."""
    text = entry.response
    start = answer_start(text, delimiters, entry.thinking)
    cut_off = entry.cut_off or start is None
    tokens = count(text) + (not cut_off) if entry.tokens is None else entry.tokens
    spans = segment(text, StepRules(), entry.thinking, delimiters)
    steps = tuple(
        Step(first, last, tokens * (last - first) // max(len(text), 1), repeat=repeat)
        for (first, last), repeat in zip(spans, repeats(text[first:last] for first, last in spans), strict=True)
    )
    thought = count(text[:start].rstrip()) * entry.thinking if entry.tokens is None else None
    return Generation(text, tokens, 0, "budget" if cut_off else "end", entry.thinking, steps, start, thought)
