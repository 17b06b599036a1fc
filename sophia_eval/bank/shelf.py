"""Finding the bank for a dataset, and refusing one that does not belong to the run."""

from collections.abc import Iterable
from pathlib import Path

from sophia_eval.bank.store import MANIFEST, Bank
from sophia_eval.errors import SophiaError
from sophia_eval.problems.benchmark import BENCHMARKS
from sophia_eval.reasoning.thinking import Delimiters
from sophia_eval.store.files import package_data
from sophia_eval.store.identity import ModelId


class Shelf:
    """One bank, a folder of them by dataset name, or with no path those that ship for a model of this last name.

    Names decide nothing more: a mirror has another owner, and `check_weights` tells whether it is the same model.
    """

    def __init__(self, path: str | Path | None, model: str) -> None:
        self._model = model
        folder = package_data("bank") / Path(model).name if path is None else Path(str(path))
        inner = [folder / dataset for dataset in BENCHMARKS if (folder / dataset / MANIFEST).exists()]
        self.single = path is not None and not inner
        if strays := [each for each in inner if each.resolve().parent != folder.resolve()]:
            raise SophiaError(f"{strays[0]} is a link out of its folder: name the bank itself")
        self.banks = {bank.dataset: bank for bank in map(Bank.load, [folder] if self.single else inner)}

    @property
    def delimiters(self) -> Delimiters | None:
        return next((bank.delimiters for bank in self.banks.values() if bank.delimiters), None)

    def __getitem__(self, dataset: str) -> Bank:
        if dataset not in self.banks:
            raise self.missing(dataset)
        return self.banks[dataset]

    def missing(self, dataset: str) -> SophiaError:
        found = f"the bank is for {', '.join(self.banks)}, not" if self.single else f"{self._model} has no bank for"
        return SophiaError(
            f"{found} {dataset}: run `sophia-eval collect --model {self._model} --dataset {dataset} --out traces`, "
            "then `sophia-eval build traces --out my-bank`, and pass bank=my-bank"
        )

    def for_task(self, task: str) -> Bank:
        """For a task that is not ours: the one bank given, or else the one that the task's name points to."""
        named = next((dataset for dataset in BENCHMARKS if dataset in task.split("_")), None)
        if named is None and not self.single:
            raise SophiaError(f"cannot tell which bank suits the task {task}: pass bank= with one bank's folder")
        return self[named or next(iter(self.banks))]


def check_weights(role: str, built_for: ModelId | None, found: ModelId) -> None:
    if built_for is None:
        raise SophiaError(f"the bank was built without an {role}: build it with the recipe paper")
    if not built_for.same(found):
        raise SophiaError(
            f"the bank belongs to the {role} {built_for.name} (weights {built_for.fingerprint}), "
            f"not {found.name} (weights {found.fingerprint}): use that {role}, or build a bank for this one"
        )


def check_prompt(bank: Bank, prompt: str) -> None:
    if bank.prompt != prompt:
        raise SophiaError("the bank was built with another prompt or chat template: use that one, or build it again")


def check_delimiters(bank: Bank, found: Delimiters | None) -> None:
    if bank.delimiters not in (None, found):
        assert bank.delimiters
        raise SophiaError(
            f"the bank's thinking runs from {bank.delimiters.start!r} to {bank.delimiters.end!r}: "
            "give those as think_start_token and think_end_token, or build it again"
        )


def check_unseen(bank: Bank, questions: Iterable[str]) -> None:
    """Refuse to score questions that the bank has seen."""
    if shared := sum(map(bank.has_seen, set(questions))):
        raise SophiaError(
            f"{shared} of these questions were used to build the bank: "
            "evaluate on others, or build it from a train split"
        )


def embedder_source(bank: Bank, chosen: str | None) -> str:
    """Where to load the embedder from. A bank may name a hub model, but never makes us open a folder."""
    if bank.embedder is None:
        raise SophiaError("the bank was built without an embedder, and this recipe needs one: build it again")
    if chosen is not None:
        return chosen
    name = bank.embedder.name
    if ":" in name or name.count("/") > 1 or name.startswith((".", "/", "~")) or "\\" in name or Path(name).exists():
        raise SophiaError(
            f"the bank's embedder {name!r} is a local folder: say where it is, with embedder= or --embedder"
        )
    return name
