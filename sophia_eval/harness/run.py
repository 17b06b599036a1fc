"""`run`: every condition through lm-eval, with the models loaded once and shared work done once."""

import platform
import shutil
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from sophia_eval import runs, storage
from sophia_eval.bank.shelf import Shelf, check_prompt, check_unseen, embedder_source
from sophia_eval.engine import decode
from sophia_eval.engine.generator import Steering
from sophia_eval.engine.load import (
    LoadOptions,
    context_length,
    default_device,
    default_dtype,
    load_tokenizer,
    public_name,
    read_config,
)
from sophia_eval.errors import SophiaError
from sophia_eval.harness.model import SophiaLM
from sophia_eval.harness.tasks import prefix_documents
from sophia_eval.problems import budget, load_problems, prompt
from sophia_eval.records import CONDITIONS
from sophia_eval.runs import Answer, Replay, Run, RunSettings


@dataclass(frozen=True)
class Plan:
    dataset: str
    steering: Steering = field(default_factory=Steering)
    conditions: tuple[str, ...] = CONDITIONS
    limit: int | None = None  # questions; 0 for the hit rate alone
    prefixes: int | None = None  # for each state; 0 for no hit rate
    max_tokens: int | None = None  # None: the budget of the bank's traces
    data_dir: str | None = None
    questions: str | None = None


@dataclass
class Bench:
    """A model and a bank, ready for any number of runs. The model loads when the first one needs it."""

    model: str
    bank: str | None
    options: LoadOptions = field(default_factory=LoadOptions)
    embedder: str | None = None
    batch_size: int | None = None

    @cached_property
    def _lm(self) -> SophiaLM:
        options = {key: value for key, value in asdict(self.options).items() if value}
        return SophiaLM(self.model, condition="greedy", embedder=self.embedder, batch_size=self.batch_size, **options)

    def run(self, plan: Plan, out: Path, overwrite: bool = False) -> Run:
        shelf = Shelf(self.bank, self.model)
        settings, questions, prefixes = self._check(plan, shelf)
        with storage.locked(out):
            # The settings name the bank's model. A finished run must not pass for one of another.
            asked = asdict(settings) | {"asked": [public_name(self.model), self.options.revision]}
            storage.claim(out / runs.SETTINGS, asked, (runs.RESULTS, runs.JOURNAL), overwrite)
            if not (out / runs.RESULTS).exists():
                self._lm.configure(shelf, plan.steering, out / runs.JOURNAL)
                answers = self._evaluate(
                    plan, f"sophia_{plan.dataset}", questions, plan.conditions, settings.max_tokens
                )
                replays = self._evaluate(plan, "sophia_hit_rate", prefixes, CONDITIONS, settings.max_tokens)
                Run(
                    settings,
                    _environment(self._lm.device),
                    tuple(_answer(*each) for each in answers),
                    tuple(_replay(*each) for each in replays),
                ).save(out)
            shutil.rmtree(out / runs.JOURNAL, ignore_errors=True)
            return Run.load(out)

    def _check(self, plan: Plan, shelf: Shelf) -> tuple[RunSettings, int, int]:
        """Find every fault that needs no weights. Returns the settings, and the counts of questions and prefixes."""
        bank = shelf[plan.dataset]
        policy = plan.steering.policy(bank, "sophia")
        if policy.recipe.reads_states:
            embedder_source(bank, self.embedder)
        problems = (
            [] if plan.limit == 0 else load_problems(plan.dataset, "test", plan.data_dir, plan.questions)[: plan.limit]
        )
        check_unseen(bank, (problem.hash for problem in problems))
        prefixes = prefix_documents(policy.recipe, plan.prefixes, plan.data_dir)
        if not problems and not prefixes:
            raise SophiaError("there is no question and no prefix to run: raise --limit or --prefixes")
        context, tokenizer = (
            context_length(read_config(self.model, self.options)),
            load_tokenizer(self.model, self.options),
        )
        check_prompt(bank, tokenizer.prompt_hash(plan.dataset))
        for problem in problems:
            decode.check_prompt(
                len(tokenizer.chat(prompt(plan.dataset, problem.question))), context, f"{problem.split}/{problem.index}"
            )
        settings = RunSettings(
            model=bank.target,
            dtype=self.options.dtype or default_dtype(self.options.device or default_device()),
            dataset=plan.dataset,
            questions=storage.digest([(problem.question, problem.gold) for problem in problems]),
            prompt=bank.prompt,
            max_tokens=plan.max_tokens or bank.max_tokens or budget(plan.dataset),
            bank=bank.hash,
            states=len(bank.states.centroids),
            recipe=plan.steering.recipe,
            alpha=policy.alpha,
            layers=policy.layers,
            seed=policy.seed,
            target=plan.steering.target,
            min_dwell=plan.steering.min_dwell,
            conditions=plan.conditions,
            prefixes=storage.digest([document["prefix"] for document in prefixes]),
        )
        return settings, len(problems), len(prefixes)

    def _evaluate(
        self, plan: Plan, task: str, count: int, conditions: tuple[str, ...], max_tokens: int
    ) -> list[tuple[str, dict[str, Any]]]:
        """lm-eval's logged samples. The first condition decodes them all; the others read the journal."""
        if not count:
            return []
        metadata = asdict(plan) | asdict(plan.steering) | {"pretrained": self.model, "bank": self.bank}
        loaded = TaskManager(
            include_path=storage.package_data("tasks"), include_defaults=False, metadata=metadata
        ).load(task)
        loaded["tasks"][task].set_config("generation_kwargs", {"max_gen_toks": max_tokens}, update=True)
        samples = []
        for condition in conditions:
            self._lm.condition, self._lm.companions = condition, conditions
            results = evaluate(self._lm, loaded, limit=count, bootstrap_iters=0)
            samples += [(condition, sample) for sample in results["samples"][task]]
        return samples


def _answer(condition: str, sample: dict[str, Any]) -> Answer:
    doc, made = sample["doc"], sample["filtered_resps"][0].generation
    return Answer(
        condition, doc["hash"], doc["split"], doc["index"], doc["question"], doc["gold"], bool(sample["acc"]), made
    )


def _replay(condition: str, sample: dict[str, Any]) -> Replay:
    doc, made = sample["doc"], sample["filtered_resps"][0].generation
    step = made.steps[doc["step"]]
    text = made.text[step.start : step.end]
    return Replay(
        condition, doc["hash"], doc["step"], doc["state"], bool(sample["hit_rate"]), bool(sample["overran"]), text
    )


def _environment(device: torch.device) -> dict[str, Any]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return {
        "versions": {name: version(name) for name in ("sophia-eval", "lm-eval", "transformers", "torch")},
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
    }
