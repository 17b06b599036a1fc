"""A user's own lm-eval task, and a launch of `lm_eval`."""

import json
import re
import uuid

import yaml
from lm_eval import simple_evaluate
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager

from sophia_eval.store.files import package_data


def launch(arguments, tasks, out=None, budget=100, **options):
    """As the `lm_eval` command does it."""
    manager = TaskManager(include_path=package_data("tasks"), include_defaults=False, metadata=arguments)
    tracker = EvaluationTracker(output_path=out and str(out))
    options = {"limit": 6, "log_samples": False, "bootstrap_iters": 9} | options
    options.setdefault("gen_kwargs", budget and {"max_gen_toks": budget})
    results = simple_evaluate(
        "sophia", arguments, list(map(str, tasks)), task_manager=manager, evaluation_tracker=tracker, **options
    )
    if out:
        tracker.save_results_aggregated(results, None)
    return results


def first(pattern, *more):
    """A `filter_list`."""
    steps = [{"function": "regex", "regex_pattern": pattern}, *({"function": each} for each in (*more, "take_first"))]
    return [{"name": "first", "filter": steps}]


def write_task(folder, rows=30, edit=lambda row: row, **changes):
    """A random model is "right" when the first a or e that it writes is the one asked for."""
    for split, numbers in (("train", range(rows)), ("test", range(100, 106))):
        lines = (
            json.dumps(edit({"question": f"Is {at} even or odd?", "vowel": "ae"[at % 2], "at": at})) for at in numbers
        )
        (folder / f"{split}.jsonl").write_text("\n".join(lines))
    config = {
        "task": "vowels",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {split: str(folder / f"{split}.jsonl") for split in ("train", "test")},
            "cache_dir": str(folder / uuid.uuid4().hex),
        },
        "training_split": "train",
        "fewshot_split": "train",
        "test_split": "test",
        "num_fewshot": 1,
        "output_type": "generate_until",
        "description": "Be brief.",
        "doc_to_text": "Q: {{question}}",
        "doc_to_target": "vowel",
        "generation_kwargs": {"until": ["? But"], "max_gen_toks": 100},
        "filter_list": first("([ea])"),
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    path = folder / "vowels.yaml"
    text = yaml.safe_dump({key: value for key, value in (config | changes).items() if value is not None})
    path.write_text(re.sub(r"'(!function .*)'", r"\1", text))
    return path
