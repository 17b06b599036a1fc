"""Finding the bank for a dataset, and refusing one that does not belong to the run."""

from collections.abc import Iterable
from pathlib import Path

from sophia_eval.bank.store import MANIFEST, Bank
from sophia_eval.errors import SophiaError
from sophia_eval.problems.benchmark import BENCHMARKS, TASK_PREFIX, Benchmark
from sophia_eval.reasoning.thinking import Delimiters
from sophia_eval.store.files import package_data
from sophia_eval.store.identity import ModelId


class Shelf:
    """One bank or control vector, a folder of banks, or with no path those that ship for a model of this last name.

    Names decide nothing more: a mirror has another owner, and `check_weights` tells whether it is the same model.
    """

    def __init__(self, path: str | Path | None, model: str) -> None:
        self._model, self._shipped = model, path is None
        shipped = package_data("bank") / Path(model).name
        folder = shipped if path is None else Path(str(path))
        if path in BENCHMARKS and not folder.exists() and (shipped / folder).exists():
            folder = shipped / folder
        inner = [] if (folder / MANIFEST).exists() else sorted(each.parent for each in folder.glob(f"*/{MANIFEST}"))
        self.single = path is not None and not inner
        if strays := [each for each in inner if each.resolve().parent != folder.resolve()]:
            raise SophiaError(f"{strays[0]} is a link out of its folder: name the bank itself")
        read = _control_vector if folder.suffix == ".gguf" else Bank.load
        banks = list(map(read, [folder] if self.single else inner))
        self.banks = {bank.dataset: bank for bank in sorted(banks, key=_usual_order)}
        if len(self.banks) < len(banks):
            raise SophiaError(f"{folder} holds two banks for one dataset: name the one that you mean")

    @property
    def delimiters(self) -> Delimiters | None:
        return next((bank.delimiters for bank in self.banks.values() if bank.delimiters), None)

    def __getitem__(self, dataset: str) -> Bank:
        if dataset not in self.banks:
            raise self.missing(dataset)
        return self.banks[dataset]

    def missing(self, dataset: str | None = None) -> SophiaError:
        if dataset is None:
            return SophiaError(
                f"no bank ships for {self._model}: make one with `sophia-eval collect` and `sophia-eval build`, "
                "and pass it with bank= or --bank"
            )
        found = f"the bank is for {', '.join(self.banks)}, not" if self.single else f"{self._model} has no bank for"
        task = " --task NAME_OR_YAML" * dataset.startswith(TASK_PREFIX)
        return SophiaError(
            f"{found} {dataset}: run `sophia-eval collect --model {self._model}{task or f' --dataset {dataset}'} "
            f"--out traces`, then `sophia-eval build traces{task} --out my-bank`, and pass bank=my-bank"
            + ". Or allow another bank, with transfer=True or --transfer"
            * bool(self.banks)
        )

    def usual(self) -> Bank:
        """The only one, or of those that ship, the one for GSM8K."""
        if not self.banks:
            raise self.missing()
        if len(self.banks) > 1 and not self._shipped:
            raise SophiaError(f"there are banks for {', '.join(self.banks)}: choose one with bank= or --bank")
        return next(iter(self.banks.values()))

    def own(self, benchmark: Benchmark) -> Bank | None:
        return self.banks.get(benchmark.dataset) or self.banks.get("")

    def find(self, benchmark: Benchmark, transfer: bool = False) -> Bank:
        """Its own bank. With `transfer`, that of a dataset which a task's name holds will do, or the usual."""
        if own := self.own(benchmark):
            return own
        if not transfer:
            raise self.missing(benchmark.dataset)
        words = benchmark.name.removeprefix(TASK_PREFIX).split("_")
        return next((bank for dataset, bank in self.banks.items() if dataset in words), None) or self.usual()


def _control_vector(path: Path) -> Bank:
    from sophia_eval.bank.control_vectors import read  # gguf is slow to import

    return read(path)


def _usual_order(bank: Bank) -> int:
    return [*BENCHMARKS, bank.dataset].index(bank.dataset)


def check_shape(bank: Bank, depth: int, width: int) -> None:
    """All that can be checked of a control vector."""
    found = next(iter(bank.vectors.values())).shape[1]
    if found != width or bank.layers[-1] >= depth:
        raise SophiaError(
            f"{bank.target.name} is {found} wide and reaches layer {bank.layers[-1]}, but this model is {width} wide "
            f"with layers 0-{depth - 1}: use the model that it was made for"
        )


def check_weights(role: str, built_for: ModelId | None, found: ModelId) -> None:
    if built_for is None:
        raise SophiaError(f"the bank was built without an {role}: build it with the recipe paper")
    if not built_for.same(found):
        raise SophiaError(
            f"the bank belongs to the {role} {built_for.name} (weights {built_for.fingerprint}), "
            f"not {found.name} (weights {found.fingerprint}): use that {role}, or build a bank for this one"
        )


def check_prompt(bank: Bank, prompt: str) -> None:
    if bank.prompt != prompt and not bank.portable:
        raise SophiaError(
            "the bank was built with another prompt or chat template: use that one, or build it again, "
            "or pass transfer=True or --transfer"
        )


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
