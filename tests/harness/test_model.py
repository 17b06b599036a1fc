"""The lm-eval model and tasks."""

import json
import shutil

import pytest
import tiny
import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from sophia_eval.bank.store import Bank
from sophia_eval.errors import SophiaError
from sophia_eval.harness.model import SophiaLM
from sophia_eval.problems.benchmark import BENCHMARKS, find_benchmark
from sophia_eval.store.files import package_data
from sophia_eval.store.runs import Run


def manager(arguments):
    return TaskManager(include_path=package_data("tasks"), include_defaults=False, metadata=arguments)


def samples(arguments, task="sophia_starter", max_tokens=100, limit=3, **options):
    loaded = manager(arguments).load(task)
    for each in loaded["tasks"].values():
        each.set_config("generation_kwargs", {"max_gen_toks": max_tokens}, update=True)
    return evaluate(SophiaLM(**arguments), loaded, limit=limit, bootstrap_iters=0, **options)["samples"]


def texts(found, task="sophia_starter"):
    return [sample["filtered_resps"][0] for sample in found[task]]


def stock(context, **arguments):
    return Instance("generate_until", {}, (context, arguments), 0, metadata=("other_task", 0, 1))


@pytest.mark.parametrize("condition", ["greedy", "random", "negative", "sophia"])
def test_a_condition_alone_equals_its_share_of_a_run(pipeline, condition):
    name = {"greedy": "greedy", "sophia": "paper"}.get(condition, f"paper/{condition}")
    shared = [answer.generation for answer in Run.load(pipeline.run).answers if answer.condition == name][:3]
    found = samples(pipeline.arguments | {"condition": condition})["sophia_starter"]
    assert [sample["filtered_resps"][0].generation for sample in found] == shared
    assert [sample["tokens"] for sample in found] == [made.tokens for made in shared]
    assert len(found[0]["doc"]["sophia"]["steps"]) == len(shared[0].steps)
    assert any(sample["steered"] for sample in found) == (condition != "greedy")


def test_simple_evaluate_records_the_settings(pipeline):
    results = simple_evaluate(
        "sophia", pipeline.arguments, ["sophia_hit_rate"], limit=3, task_manager=manager(pipeline.arguments)
    )
    recorded = results["config"]["sophia"]
    assert (recorded["condition"], recorded["recipe"]) == ("sophia", "paper")
    assert recorded["banks"] == {
        "starter": {"hash": Bank.load(pipeline.bank).hash, "alpha": 0.3, "layers": (2, 3), "min_dwell": 2}
    }
    assert len({sample["doc"]["state"] for sample in results["samples"]["sophia_hit_rate"]}) > 1
    assert {"hit_rate,none", "overran,none"} <= set(results["results"]["sophia_hit_rate"])


def test_our_metrics_are_not_looked_up_on_the_hub(monkeypatch):
    monkeypatch.setattr("lm_eval.api.task.get_metric", lambda name, *args: pytest.fail(f"{name} was looked up"))
    [task] = manager({}).load("sophia_starter")["tasks"].values()
    assert list(task.aggregation()) == ["acc", "tokens", "truncated", "steered", "repeated"]


def test_the_template_is_used_once_with_or_without_the_flag(pipeline):
    assert texts(samples(pipeline.arguments)) == texts(samples(pipeline.arguments, apply_chat_template=True))


def test_every_task_runs_on_its_real_file(data_dir, tmp_path):
    model = tiny.save(tiny.model(max_position_embeddings=4096), tmp_path)
    found = samples(
        {"pretrained": model, "condition": "greedy", "data_dir": str(data_dir)}, "sophia", max_tokens=4, limit=2
    )
    assert {task: [sample["tokens"] for sample in each] for task, each in found.items()} == {
        f"sophia_{name}": [4, 4] for name in list(BENCHMARKS)[:4]
    }
    assert [len(find_benchmark(name).problems("test", data_dir)) for name in list(BENCHMARKS)[:4]] == [
        1319,
        254,
        651,
        500,
    ]


def test_task_files_and_commands_share_their_budgets(tmp_path):
    (tmp_path / "own.csv").write_text("question,answer\nWhat?,B\n")
    for dataset in BENCHMARKS:
        (tmp_path / "own.csv").write_text(f"Question,Answer\nWhat?,{'B' if dataset in ('aqua', 'logiqa') else 2}\n")
        [task] = manager({"questions": tmp_path / "own.csv"}).load(f"sophia_{dataset}")["tasks"].values()
        assert task.config.generation_kwargs == {"until": [], "max_gen_toks": BENCHMARKS[dataset].budget}
        assert [doc["question"] for doc in task.eval_docs] == ["What?"]


def test_stock_requests_equal_hf_under_greedy_and_are_steered_otherwise(pipeline):
    requests = [stock("One. " * count, until=["Wait,"], max_gen_toks=60) for count in (1, 9, 4)]
    expected = HFLM(pipeline.model, device="cpu").generate_until(requests)
    assert SophiaLM(pipeline.model, condition="greedy").generate_until(requests) == expected
    unstopped = [stock("One. " * count, max_gen_toks=100) for count in (1, 9, 4)]
    steered = SophiaLM(**pipeline.arguments, transfer=True).generate_until(unstopped)
    assert any(response.generation.steered_tokens for response in steered)


def test_repeats_of_a_sampled_request_differ(pipeline):
    request = stock("One.", do_sample=True, temperature=1.0, max_gen_toks=20)
    request.repeats = 2
    first, second = SophiaLM(pipeline.model, condition="greedy", seed=1).generate_until([request, request])
    assert first != second
    assert SophiaLM(pipeline.model, condition="greedy", seed=1).generate_until([request]) == [first]


def test_greedy_ignores_the_models_own_repetition_penalty(pipeline, tmp_path):
    config = shutil.copytree(pipeline.model, tmp_path / "model") / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"repetition_penalty": 3.0}))
    found = [
        SophiaLM(name, condition="greedy").generate_until([stock("One.", max_gen_toks=60)])
        for name in (pipeline.model, str(config.parent))
    ]
    assert found[0] == found[1]


def test_log_likelihoods_are_served_under_greedy_alone(pipeline):
    request = [Instance("loglikelihood", {}, ("One", " two"), 0)]
    assert SophiaLM(pipeline.model, condition="greedy").loglikelihood(request) == HFLM(
        pipeline.model, device="cpu"
    ).loglikelihood(request)
    with pytest.raises(SophiaError, match="generate nothing"):
        SophiaLM(**pipeline.arguments).loglikelihood(request)


def test_a_lora_adapter_is_applied(pipeline, tmp_path):
    import peft

    peft.get_peft_model(
        tiny.model().network, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    ).save_pretrained(tmp_path)
    request = [stock("One.", max_gen_toks=30)]
    adapted = SophiaLM(pipeline.model, condition="greedy", peft=str(tmp_path)).generate_until(request)
    assert adapted == HFLM(pipeline.model, device="cpu", peft=str(tmp_path)).generate_until(request)
    assert adapted != SophiaLM(pipeline.model, condition="greedy").generate_until(request)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"alpah": 0.1}, "did you mean 'alpha'"),
        ({"condition": "sofia"}, "did you mean 'sophia'"),
        ({"recipe": "finnish"}, "did you mean 'finish'"),
        ({"recipe": "goto"}, "target of goto is missing"),
        ({"recipe": "goto", "target": 9}, "supports no vector"),
        ({"alpha": float("nan")}, "finite number"),
        ({"layers": "2-9"}, "layers out of range"),
        ({"layers": "x"}, "cannot read layers"),
        ({"think_start_token": "<ponder>"}, "pass think_end_token"),
        ({"think_end_token": 99999}, "no token 99999"),
        ({"quantize": "int4"}, "did you mean 'int8'"),
        ({"quantize": "int8", "dtype": "bfloat16"}, "in float32"),
        ({"batch_size": 0}, "batch_size"),
        ({"token": "hf_secret"}, "set HF_TOKEN"),
        ({"bank": None}, "sophia-eval collect"),
        ({"bank": 2025}, "2025 has no bank.json"),
        ({"embedder": None}, "is a local folder"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_loads(pipeline, monkeypatch, changes, message):
    monkeypatch.setattr(HFLM, "_create_model", lambda *args, **kwargs: pytest.fail("the model loaded"))
    with pytest.raises(SophiaError, match=message) as caught:
        SophiaLM(**pipeline.arguments | changes)
    assert "hf_secret" not in str(caught.value)


def test_a_mistyped_generation_argument_is_refused(pipeline):
    with pytest.raises(SophiaError, match="did you mean 'temperature'"):
        SophiaLM(pipeline.model, condition="greedy").generate_until([stock("One.", temprature=1)])


def test_the_users_name_for_the_budget_wins_over_the_tasks(pipeline):
    model = SophiaLM(pipeline.model, condition="greedy")
    requests = [stock("One.", max_gen_toks=50, max_new_tokens=7), stock("One.", max_new_tokens=50, max_gen_toks=7)]
    assert [response.generation.tokens for response in model.generate_until(requests)] == [7, 7]


def test_a_stock_tasks_log_has_the_steps_and_its_template_a_fixed_date(tmp_path):
    words = tiny.tokenizer(template="{{ strftime_now('%Y') }}" + tiny.TEMPLATE)
    (tmp_path / "rows.jsonl").write_text('{"question": "One?", "answer": "1"}')
    task = {
        "task": "theirs",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [], "max_gen_toks": 9},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    arguments = {"pretrained": tiny.save(tiny.model(words=words), tmp_path / "model"), "condition": "greedy"}
    [sample] = simple_evaluate("sophia", arguments, [task], apply_chat_template=True, task_manager=manager({}))[
        "samples"
    ]["theirs"]
    assert sample["arguments"][0][0] == "2025<user>One?<model>"
    assert sample["doc"]["sophia"]["tokens"] == 9


def test_a_model_that_its_owner_goes_on_training_is_decoded_as_it_is_now():
    model, request = tiny.model(), [stock("One.", max_gen_toks=30)]
    ours = SophiaLM(model.network, tokenizer=model.tokenizer.backend, condition="greedy")
    before = ours.generate_until(request), ours.get_model_info()["sophia"]["model"]
    model.network.load_state_dict(tiny.model(seed=3).network.state_dict())
    fresh = SophiaLM(model.network, tokenizer=model.tokenizer.backend, condition="greedy")
    assert ours.generate_until(request) == fresh.generate_until(request) != before[0]
    assert ours.get_model_info()["sophia"]["model"] == fresh.get_model_info()["sophia"]["model"] != before[1]


def test_the_sampling_baseline_follows_lm_evals_seed(pipeline):
    def sampled(seed):
        torch.manual_seed(seed)
        return SophiaLM(pipeline.model, condition="sampling").generate_until([stock("One.", max_gen_toks=20)])

    assert sampled(1) == sampled(1) != sampled(2)


def test_max_gen_toks_is_the_budget_of_a_task_that_sets_none(pipeline):
    model = SophiaLM(pipeline.model, condition="greedy", max_gen_toks=5, dtype="auto")
    assert [
        each.generation.tokens for each in model.generate_until([stock("One."), stock("One.", max_gen_toks=7)])
    ] == [5, 7]
