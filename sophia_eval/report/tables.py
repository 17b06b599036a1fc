"""The tables of a report."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev

from sophia_eval import grading
from sophia_eval.errors import SophiaError
from sophia_eval.report import frontier, hit_rates
from sophia_eval.report.standings import Entrant, Standing, by_model
from sophia_eval.report.table import MISSING, Table, caveats, number, show

_WHO = ["Dataset", "Method"]
_Columns = Mapping[str, tuple[str, bool, bool]]  # a measure, whether it is paired with greedy, and shows its interval


def tables(found: Sequence[Standing]) -> list[Table]:
    made: list[Table] = []
    for model, own in by_model(found).items():
        answered = [each for each in own if each.entrants]
        made += [summary(model, answered), *frontier.tables(model, answered)]
        made += [_accuracy(model, answered), _tokens(model, answered), _cost(model, answered), _seeds(model, answered)]
        made += [_rivals(model, answered), *hit_rates.tables(model, own), _settings(model, own)]
    return [table for table in made if table.rows]


def summary(model: str, found: Sequence[Standing]) -> Table:
    """The one for a paper: a row for each method, and a group of columns for each dataset."""

    def cells(standing: Standing, name: str) -> list[str]:
        entrant, greedy = next((each for each in standing.entrants if each.name == name), None), standing.greedy
        if entrant is None:
            return [MISSING] * 3
        saved = number(100 * entrant.saved(greedy)[0]) if greedy and greedy is not entrant else MISSING
        return [number(100 * entrant.accuracy.value, 1), number(entrant.tokens.value), saved]

    names = dict.fromkeys(each.name for standing in found for each in standing.entrants)
    rows = [[name, *(cell for standing in found for cell in cells(standing, name))] for name in names]
    counts = "; ".join(f"{each.dataset}: {each.terms}" for each in found)
    note = f"Accuracy in percent, mean tokens a response, and the percent of greedy's tokens saved. {counts}."
    groups = ["", *(each.dataset for each in found for _ in range(3))]
    return Table(
        f"Summary: {model}",
        ["Method", *["Acc.", "Tokens", "Saved"] * len(found)],
        rows,
        note + _caveats(found),
        groups=groups,
    )


def _caveats(found: Sequence[Standing]) -> str:
    return caveats((standing.dataset, each.arm) for standing in found for each in standing.entrants)


def _of_answers(title: str, found: Sequence[Standing], columns: _Columns, note: str) -> Table:
    def cell(entrant: Entrant, greedy: Entrant | None, name: str, paired: bool, interval: bool) -> str:
        if paired and greedy in (None, entrant):
            return MISSING
        return show(entrant.measure(name, greedy if paired else None), interval)

    rows = [
        [standing.dataset, each.name, *(cell(each, standing.greedy, *column) for column in columns.values())]
        for standing in found
        for each in standing.entrants
    ]
    return Table(title, [*_WHO, *columns], rows, note + _caveats(found), len(_WHO)).without_empty_columns()


def _accuracy(model: str, found: Sequence[Standing]) -> Table:
    setups = [each.run.setup for each in found]
    columns = {"Accuracy %": ("acc", False, True), "Minus greedy": ("acc", True, True)}
    note = "Brackets are 95% intervals, clustered by question."
    if any(each.measure("boxed") for standing in found for each in standing.entrants):
        note += " Boxed is among the responses that end."
    if counts := " or ".join(sorted({str(each.samples) for each in setups if each.samples > 1})):
        columns |= {f"pass@{counts} %": ("pass", False, True), "Pass minus greedy": ("pass", True, True)}
        note += f" Accuracy is avg@{counts}."
    if any((each.sampling or {}).get("temperature") for each in setups):
        note += " Under sampling, 'greedy' is the unsteered model."
    if graders := sorted({each.grader for each in setups if not each.metric}):
        note += f" Marked by grader {' and '.join(map(str, graders))}"
        current = graders == [grading.VERSION]
        note += (
            "." if current else f"; this release has {grading.VERSION}, and the command regrade applies it to a run."
        )
    if any(each.metric for each in setups):
        note += " A task is marked by its own metric, and a response that is cut off is wrong."
    return _of_answers(f"Accuracy: {model}", found, columns | {"Boxed %": ("boxed", False, False)}, note)


def _tokens(model: str, found: Sequence[Standing]) -> Table:
    columns = {
        "Tokens": ("tokens", False, True),
        "Minus greedy": ("tokens", True, True),
        "Median": ("tokens_median", False, False),
        "If right": ("tokens_correct", False, False),
        "If wrong": ("tokens_incorrect", False, False),
        "Cut off %": ("truncated", False, True),
        "Cut off minus greedy": ("truncated", True, True),
        "Steered %": ("steered", False, False),
        "Repeated steps %": ("repeated", False, False),
    }
    note = "Means over responses. Every generated token counts, also one that was forced or taken back."
    return _of_answers(f"Token count: {model}", found, columns, note)


def _cost(model: str, found: Sequence[Standing]) -> Table:
    columns = {
        "Prompt": ("tokens_prompt", False, False),
        "Thinking": ("tokens_thinking", False, False),
        "Answer": ("tokens_answer", False, False),
        "Embedder": ("tokens_embedded", False, False),
        "After the answer %": ("after_answer", False, False),
    }
    note = (
        "Mean tokens a response. The model reads the prompt, and writes the thinking, trials included, and the answer. "
        "The embedder only reads."
    )
    times = [f"{each.dataset} took {seconds} s" for each in found if (seconds := each.run.environment.get("seconds"))]
    if any(each.measure("after_answer") for standing in found for each in standing.entrants):
        note += " The last column is the share of a right response's thinking after it first states the answer."
    note += f" In wall time for all arms together, {', '.join(times)}." * bool(times)
    table = _of_answers(f"Cost: {model}", found, columns, note)
    return table if len(table.columns) > len(_WHO) else Table("", [], [])


def _seeds(model: str, found: Sequence[Standing]) -> Table:
    def spread(entrant: Entrant, field: str, scale: int, digits: int) -> str:
        turns = sorted({each.sample for each in entrant.answers})
        means = [
            scale * fmean(getattr(each, field) for each in entrant.answers if each.sample == turn) for turn in turns
        ]
        return "{} ± {} ({} to {})".format(*(number(summary(means), digits) for summary in (fmean, stdev, min, max)))

    rows = [
        [standing.dataset, each.name, str(count), spread(each, "correct", 100, 1), spread(each, "tokens", 1, 0)]
        for standing in found
        for each in standing.entrants
        if (count := len({answer.sample for answer in each.answers})) > 1
    ]
    note = "Each sample of a question has its own seed. This is the mean over seeds, its standard deviation and range."
    return Table(f"Across seeds: {model}", [*_WHO, "Seeds", "Accuracy %", "Tokens"], rows, note + _caveats(found), 2)


def rivals(standing: Standing) -> Iterator[tuple[Entrant, Entrant]]:
    """Each recipe with its controls, and the first also with every other method."""
    steered = [each for each in standing.entrants if each.arm.steers]
    for entrant in steered:
        yield from ((entrant, control) for control in standing.controls_of(entrant))
    others = (each for each in standing.entrants if steered and each not in (steered[0], standing.greedy))
    yield from ((steered[0], each) for each in others if not each.is_control)


def _differences(title: str, pairs: Sequence[tuple[Standing, Entrant, Entrant]]) -> Table:
    columns = {"Accuracy %": "acc", "Tokens": "tokens", "Cut off %": "truncated"}
    rows = [
        [standing.dataset, f"{one.name} − {other.name}", *(show(one.measure(name, other)) for name in columns.values())]
        for standing, one, other in pairs
    ]
    note = caveats((standing.dataset, each.arm) for standing, *both in pairs for each in both).strip()
    return Table(title, ["Dataset", "Method minus method", *columns], rows, note, keys=2)


def _rivals(model: str, found: Sequence[Standing]) -> Table:
    return _differences(f"Paired differences: {model}", [(each, *pair) for each in found for pair in rivals(each)])


def compared(found: Sequence[Standing], arm: str, rival: str) -> list[tuple[Standing, Entrant, Entrant]]:
    """Two arms by name, wherever they are paired."""
    pairs = [(each, one, other) for each in found if (one := each.find(arm)) and (other := each.find(rival))]
    if not pairs:
        names = dict.fromkeys(entrant.name for each in found for entrant in each.entrants)
        raise SophiaError(f"no paired runs have answers of both {arm} and {rival}: choose among {', '.join(names)}")
    return pairs


def comparison(found: Sequence[Standing], arm: str, rival: str) -> list[Table]:
    pairs = compared(found, arm, rival)
    return [
        _differences(f"Paired differences: {model}", [pair for pair in pairs if pair[0].model == model])
        for model in dict.fromkeys(pair[0].model for pair in pairs)
    ]


def _settings(model: str, found: Sequence[Standing]) -> Table:
    rows = [
        [
            *(standing.dataset, name),
            ", ".join(f"{key}={value}" for key, value in arm.settings.items() if value not in (None, "")) or MISSING,
            arm.bank or MISSING,
        ]
        for standing in found
        for name, arm in standing.run.arms.items()
        if arm.settings
    ]
    note = " ".join(dict.fromkeys(f"The dtype is {dtype}." for each in found if (dtype := each.run.setup.dtype)))
    return Table(f"Settings: {model}", [*_WHO, "Settings", "Bank"], rows, note, keys=2).without_empty_columns()
