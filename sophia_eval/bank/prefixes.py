"""Hit-rate prefixes: the markers in a bank's responses at which a recipe's own gate fires."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from sophia_eval.bank.recipes import BaseRecipe, History, Reading, Signal, Unsupported
from sophia_eval.bank.splits import Observed
from sophia_eval.bank.store import HeldOut, Prefix
from sophia_eval.hashing import digest
from sophia_eval.reasoning.transcript import Piece
from sophia_eval.store.shards import interleave


def read_trace(recipe: BaseRecipe, trace: Observed) -> list[Reading]:
    """What the recipe would have read in each piece while the trace was decoded."""
    return [reading for reading, _ in read_and_remember(recipe, trace)]


def read_and_remember(recipe: BaseRecipe, trace: Observed) -> Iterator[tuple[Reading, bool]]:
    """With each reading, whether the recipe's memory then holds anything of a step that has closed."""
    features = trace.features() if Signal.FEATURE in recipe.reads else None
    probes = trace.probes() if Signal.PROBE in recipe.reads else None
    memory = History().memory
    for at, piece in enumerate(trace.pieces):
        signals = {} if probes is None else {Signal.PROBE: probes[at]}
        if features is not None and piece.closes:
            signals[Signal.FEATURE] = features[piece.step]
        reading = recipe.read(piece, trace.steps[piece.step] * piece.closes, signals, memory)
        yield reading, piece.closes and bool(memory)


def firings(
    recipe: BaseRecipe, pieces: Sequence[Piece], readings: Sequence[Reading]
) -> Iterator[tuple[Piece, int | None]]:
    """Each piece after which a shut gate would open, with the state there.

    The gate sees only the past. Choosing by what comes next would force greedy's hit rate to zero.
    """
    history = History()
    for piece, reading in zip(pieces, readings, strict=True):
        history.add(piece, reading)
        if recipe.decide(history, False):
            yield piece, history.state


def choose(recipe: BaseRecipe, held_out: Sequence[HeldOut], most: int | None = None) -> list[Prefix]:
    """As many for each state as `build` was asked, or `most`. States are interleaved, so any limit keeps them all."""
    bank, stored = recipe.bank, recipe.fitted.prefixes
    if stored is not None:
        found = [prefix for prefix in stored if recipe.direction(prefix.state) is not None]
    else:
        read = zip(held_out, recipe.fitted.readings, strict=True)
        found = [prefix for each, readings in read if readings for prefix in _prefixes(recipe, each, readings)]
    groups = [[prefix for prefix in found if prefix.state == state] for state in recipe.possible_states]
    if stored is None:
        count = bank.settings["prefixes"] * (1 if recipe.states else 2)
        groups = [_spread(group, bank.seed)[:count] for group in groups]
    return interleave([group[:most] for group in groups])


def _prefixes(recipe: BaseRecipe, response: HeldOut, readings: tuple[Reading, ...]) -> Iterator[Prefix]:
    try:
        blind = recipe.on(recipe.bank.blind_to(response.key))
    except Unsupported:  # its vectors are not among those that were cross-fitted
        return
    places = {piece: at + 1 for at, piece in enumerate(response.pieces)}
    for piece, state in firings(blind, response.pieces, readings):
        if piece.closes:
            known = () if recipe.fitted.remembers else readings[: places[piece]]
            who = response.split, response.index, response.key
            yield Prefix(*who, piece.step + 1, state, response.tokens[: piece.known_at], response.question, known)


def fires_at_all_prefixes(recipe: BaseRecipe) -> bool:
    """False for a new gate on a bank of format 1, which kept only the prefixes of the gate that it was built with."""
    changed = recipe.settings.model_dump(exclude_defaults=True).keys() - {
        "alpha",
        "layers",
        "seed",
        recipe.main_setting,
    }
    own_gate = type(recipe).fires is recipe.fitted_by().fires and not changed
    return own_gate or recipe.fitted.prefixes is None


def _spread(prefixes: Iterable[Prefix], seed: int) -> list[Prefix]:
    """A seeded order that takes one from every question before a second from any."""
    by_question: dict[str, dict[int, Prefix]] = defaultdict(dict)
    for prefix in sorted(prefixes, key=lambda each: digest(seed, each.question_hash, each.step - 1)):
        by_question[prefix.question_hash].setdefault(prefix.step, prefix)
    return interleave([list(steps.values()) for steps in by_question.values()])
