"""`collect`: greedy traces, graded and cached with their token ids and residuals."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from sophia_eval import grading
from sophia_eval.bank.presets import choose_layers, recorded_layers
from sophia_eval.bank.store import Bank
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import LoadOptions, load, read_config, read_profile
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.pipeline.activations import request_hash, residual_arrays, residual_cache, trace_requests
from sophia_eval.pipeline.processes import joined
from sophia_eval.problems.benchmark import Benchmark
from sophia_eval.problems.files.columns import Columns
from sophia_eval.problems.identity import KeySet, loose_key
from sophia_eval.problems.questions import FILE_SPLIT, Problem, QuestionIndex
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.steering.request import require_room
from sophia_eval.store import files
from sophia_eval.store.shards import Shard
from sophia_eval.store.traces import Origin, Trace, TraceSet, TraceWriter


def questions_to_fit(
    benchmark: Benchmark, data_dir: str | None, questions: str | None, columns: Columns, like: Bank | None = None
) -> list[Problem]:
    """A user's own, or those of the fitting split that are not in the test split too, or those of a bank."""
    if like:
        splits = benchmark.fitting_splits if questions is None else (FILE_SPLIT,)
        present = (split for split in splits if questions or benchmark.may_have(split, data_dir))
        return _same_as(like, benchmark, (benchmark.problems(split, data_dir, questions, columns) for split in present))
    problems = benchmark.problems(benchmark.fitting_split(data_dir), data_dir, questions, columns)
    if questions is not None or not benchmark.may_have("test", data_dir):
        return problems
    tested = KeySet({loose_key(benchmark.bare(each)) for each in benchmark.problems("test", data_dir)})
    unseen = [each for each in problems if loose_key(benchmark.bare(each)) not in tested]
    if not unseen:
        raise SophiaError(f"every question of {benchmark.name} is in its test split: give it others to fit on")
    return unseen


def _same_as(bank: Bank, benchmark: Benchmark, splits: Iterable[list[Problem]]) -> list[Problem]:
    """In the order of their keys, which is the same in every copy of a dataset."""
    wanted, most = sorted(key for role in bank.questions.values() for key in role), 0
    for problems in splits:
        index = QuestionIndex(problems, lambda problem: bank.key(benchmark.bare(problem)))
        found = list(filter(None, map(index.find, wanted)))
        if len(found) == len(wanted):
            return found
        most = max(most, len(found))
    raise SophiaError(f"this copy of {bank.dataset} has {most} of the bank's {len(wanted)} questions: use a whole one")


def collect(
    name: str,
    options: LoadOptions,
    benchmark: Benchmark,
    problems: list[Problem],
    out: Path,
    *,
    public: bool = False,
    max_tokens: int | None = None,
    shard: Shard | None = None,
    limit: int | None = None,
    layers: str | None = None,
    batch_size: int | None = None,
    overwrite: bool = False,
) -> TraceSet | None:
    """Under `accelerate launch` each process takes a share, and only the first returns the traces."""
    split, options = problems[0].split, options.settled()
    source = digest([(each.question, each.gold) for each in problems]) if split == FILE_SPLIT else split
    problems, whole = problems[:limit], None
    if shard:
        problems, whole = shard.of(problems), digest([(each.question, each.gold) for each in problems])
    profile = read_profile(name, options)
    tokenizer, patched = profile.tokenizer, choose_layers(read_config(name, options).get_text_config(), layers)
    max_tokens = max_tokens or benchmark.decoding.budget or benchmark.budget_for(bool(tokenizer.delimiters))
    requests = trace_requests(benchmark, problems, tokenizer, max_tokens)
    for problem, request in zip(problems, requests, strict=True):
        require_room(len(request.prompt), profile.context, f"{problem.split}/{problem.index}")

    with joined() as processes, ExitStack() as scope:
        if processes.is_main_process:
            scope.enter_context(files.locked(out))
        model = load(name, options)
        origin = Origin(
            dataset=benchmark.name,
            source=source,
            rules=StepRules(),
            model=model.id,
            dtype=model.dtype,
            prompt=tokenizer.prompt_hash(benchmark),
            max_tokens=max_tokens,
            layers=patched,
            quantize=model.quantize,
            delimiters=tokenizer.delimiters,
            stopping=(profile.context, *sorted(profile.end_tokens)),
            shard=shard,
            whole=whole,
            public=public and split != FILE_SPLIT,
        )
        hashes = [request_hash(each) for each in requests]
        with processes.main_process_first():
            writer = TraceWriter(out, origin, overwrite, processes.is_main_process, hashes)
        todo = []
        for number in range(processes.process_index, len(problems), processes.num_processes):
            if (trace := writer.get(number)) is None:
                todo.append(number)
            elif trace.question != problems[number].question:
                raise SophiaError(
                    f"trace {number} in {out} answers another question: use the same data, or a new --out"
                )
            elif (marked := origin.graded(replace(trace, gold=problems[number].gold), benchmark)) != trace:
                writer[number] = marked
        cache = residual_cache(writer.folder, benchmark, model, patched)
        recording = [replace(requests[number], record=recorded_layers(patched)) for number in todo]
        for result in SteeredGenerator(model, batch_size=batch_size).stream(recording, "collect"):
            number, made = todo[result.request], result.generation
            problem = problems[number]
            assert result.residuals
            cache[number] = residual_arrays(result.pieces, result.residuals)
            writer[number] = Trace(
                split=problem.split,
                index=problem.index,
                question=problem.question,
                gold=problem.gold,
                response=made.text,
                correct=benchmark.grade(made, problem),
                truncated=made.truncated,
                thinking=made.thinking,
                tokens=result.token_ids,
                grader=grading.VERSION,
                request=hashes[number],
            )
        processes.wait_for_everyone()
        return writer.seal(len(problems)) if processes.is_main_process else None
