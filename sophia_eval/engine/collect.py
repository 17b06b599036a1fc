"""`collect`: greedy traces, graded and cached with their token ids and residuals."""

from contextlib import ExitStack
from pathlib import Path

import torch
from accelerate import PartialState
from tqdm import tqdm

from sophia_eval import storage
from sophia_eval.engine.activations import recorded_layers, residual_arrays, residual_cache
from sophia_eval.engine.decode import check_prompt, decode
from sophia_eval.engine.load import LoadOptions, context_length, load, load_tokenizer, read_config
from sophia_eval.engine.request import Request, Result
from sophia_eval.engine.runner import Runner
from sophia_eval.grading import grade_generation
from sophia_eval.presets import choose_layers
from sophia_eval.problems import FILE_SPLIT, Problem, prompt
from sophia_eval.steps import StepRules
from sophia_eval.traces import Origin, Trace, TraceSet, TraceWriter


def collect(
    name: str,
    options: LoadOptions,
    problems: list[Problem],
    out: Path,
    *,
    max_tokens: int,
    limit: int | None = None,
    layers: str | None = None,
    batch_size: int | None = None,
    overwrite: bool = False,
) -> TraceSet | None:
    """Under `accelerate launch` each process takes a share, and only the first returns the traces."""
    dataset, split, rules = problems[0].dataset, problems[0].split, StepRules()
    source = storage.digest([(each.question, each.gold) for each in problems]) if split == FILE_SPLIT else split
    problems = problems[:limit]
    config, tokenizer = read_config(name, options), load_tokenizer(name, options)
    patched = choose_layers(name, config.num_hidden_layers, layers)
    requests = [Request(tokenizer.chat(prompt(dataset, each.question)), max_tokens, rules=rules) for each in problems]
    for problem, request in zip(problems, requests, strict=True):
        check_prompt(len(request.prompt), context_length(config), f"{split}/{problem.index}")

    processes = PartialState(cpu=not torch.cuda.is_available())
    writer = TraceWriter(out)
    with ExitStack() as scope:
        if processes.is_main_process:
            scope.enter_context(storage.locked(out))
        model = load(name, options)
        if processes.is_main_process:
            dtype, instruction = str(model.network.dtype), tokenizer.prompt_hash(dataset)
            writer.claim(Origin(dataset, source, rules, model.id, dtype, instruction, max_tokens, patched), overwrite)
        processes.wait_for_everyone()
        share = range(processes.process_index, len(problems), processes.num_processes)
        todo = [number for number in share if number not in writer]
        cache = residual_cache(out, model.id, patched)
        progress = scope.enter_context(
            tqdm(desc="collect", total=len(share), initial=len(share) - len(todo), unit="trace")
        )

        def keep(result: Result) -> None:
            number, made = todo[result.request], result.generation
            problem = problems[number]
            assert result.firsts is not None and result.means is not None
            cache[number] = residual_arrays(result.pieces, result.firsts, result.means)
            correct = grade_generation(dataset, made, problem.gold)
            writer[number] = Trace(
                split,
                problem.index,
                problem.question,
                problem.gold,
                made.text,
                correct,
                made.truncated,
                made.thinking,
                result.token_ids,
            )
            progress.update()

        decode(Runner(model), [requests[number] for number in todo], keep, None, batch_size, recorded_layers(patched))
        processes.wait_for_everyone()
        return writer.seal(len(problems)) if processes.is_main_process else None
