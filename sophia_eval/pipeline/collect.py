"""`collect`: greedy traces, graded and cached with their token ids and residuals."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from sophia_eval import grading
from sophia_eval.bank.presets import choose_layers, recorded_layers
from sophia_eval.bank.store import Bank
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import LoadOptions, load, load_tokenizer, read_config, read_context
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.pipeline.activations import residual_arrays, residual_cache
from sophia_eval.pipeline.processes import joined
from sophia_eval.problems.benchmark import Benchmark, find_benchmark
from sophia_eval.problems.identity import KeySet, loose_key
from sophia_eval.problems.questions import FILE_SPLIT, Columns, Problem, QuestionIndex
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.steering.request import Request, require_room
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
    tested = KeySet({loose_key(benchmark.bare(each.question)) for each in benchmark.problems("test", data_dir)})
    unseen = [each for each in problems if loose_key(benchmark.bare(each.question)) not in tested]
    if not unseen:
        raise SophiaError(f"every question of {benchmark.name} is in its test split: give it others to fit on")
    return unseen


def _same_as(bank: Bank, benchmark: Benchmark, splits: Iterable[list[Problem]]) -> list[Problem]:
    """In the order of their keys, which is the same in every copy of a dataset."""
    wanted, most = sorted(key for role in bank.questions.values() for key in role), 0
    for problems in splits:
        index = QuestionIndex(problems, lambda question: bank.key(benchmark.bare(question)))
        found = list(filter(None, map(index.find, wanted)))
        if len(found) == len(wanted):
            return found
        most = max(most, len(found))
    raise SophiaError(f"this copy of {bank.dataset} has {most} of the bank's {len(wanted)} questions: use a whole one")


def collect(
    name: str,
    options: LoadOptions,
    problems: list[Problem],
    out: Path,
    *,
    max_tokens: int | None = None,
    shard: Shard | None = None,
    limit: int | None = None,
    layers: str | None = None,
    batch_size: int | None = None,
    overwrite: bool = False,
) -> TraceSet | None:
    """Under `accelerate launch` each process takes a share, and only the first returns the traces."""
    benchmark, split = find_benchmark(problems[0].dataset), problems[0].split
    source = digest([(each.question, each.gold) for each in problems]) if split == FILE_SPLIT else split
    problems, whole = problems[:limit], None
    if shard:
        problems, whole = shard.of(problems), digest([(each.question, each.gold) for each in problems])
    config, tokenizer = read_config(name, options), load_tokenizer(name, options)
    patched, delimiters = choose_layers(name, config.get_text_config().num_hidden_layers, layers), tokenizer.delimiters
    context, max_tokens = read_context(name, options), max_tokens or benchmark.budget_for(bool(delimiters))
    prompts = [tokenizer.chat(benchmark.prompt(each.question)) for each in problems]
    for problem, prompt in zip(problems, prompts, strict=True):
        require_room(len(prompt), context, f"{problem.split}/{problem.index}")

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
            delimiters=delimiters,
            stopping=model.stopping,
            shard=shard,
            whole=whole,
        )
        with processes.main_process_first():
            writer = TraceWriter(out, origin, overwrite, starts=processes.is_main_process)
        todo = []
        for number in range(processes.process_index, len(problems), processes.num_processes):
            if (trace := writer.get(number)) is None:
                todo.append(number)
            elif trace.question != problems[number].question:
                raise SophiaError(
                    f"trace {number} in {out} answers another question: use the same data, or a new --out"
                )
            elif trace.gold != problems[number].gold:
                writer[number] = origin.graded(trace, problems[number].gold)
        cache = residual_cache(writer.folder, origin, model, patched)
        requests = [
            Request(prompts[number], max_tokens, stop=benchmark.stop, record=recorded_layers(patched))
            for number in todo
        ]
        for result in SteeredGenerator(model, batch_size=batch_size).stream(requests, "collect"):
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
                correct=benchmark.grade(made, problem.gold, problem.question),
                truncated=made.truncated,
                thinking=made.thinking,
                tokens=result.token_ids,
                grader=grading.VERSION,
            )
        processes.wait_for_everyone()
        return writer.seal(len(problems)) if processes.is_main_process else None
