"""`starter`: synthetic multi-step word problems, made from templates by seed, with computed answers."""

import random
from collections.abc import Callable

from sophia_eval.errors import require_choice
from sophia_eval.hashing import stable_seed

SIZES = {"train": 2000, "test": 500}

_NAMES = ("Ada", "Bilal", "Chen", "Dara", "Emeka", "Freya", "Goran", "Hana", "Ines", "Jonas", "Kofi", "Lena")
_THINGS = ("marbles", "stamps", "pencils", "shells", "buttons", "postcards", "beads", "stickers", "candles")
_Draw = Callable[[int, int], int]


def _boxes(draw: _Draw, who: str, other: str, things: str) -> tuple[str, int]:
    boxes, each, given, lost = draw(4, 9), draw(6, 15), draw(3, 12), draw(2, 9)
    return (
        f"{who} has {boxes} boxes with {each} {things} in each. {who} gives {given} {things} to {other} "
        f"and then loses {lost} more. How many {things} does {who} have left?"
    ), boxes * each - given - lost


def _change(draw: _Draw, who: str, other: str, things: str) -> tuple[str, int]:
    count, price, books, cost = draw(2, 8), draw(2, 6), draw(2, 5), draw(4, 10)
    return (
        f"{who} buys {count} {things} at ${price} each, and {books} books for {other} at ${cost} each. "
        f"{who} pays with a $100 note. How many dollars of change does {who} get?"
    ), 100 - count * price - books * cost


def _together(draw: _Draw, who: str, other: str, things: str) -> tuple[str, int]:
    own, times, fewer = draw(6, 30), draw(2, 5), draw(2, 10)
    return (
        f"{who} has {own} {things}. {other} has {times} times as many as {who}. Their teacher has {fewer} fewer "
        f"than {other}. How many {things} do the three of them have together?"
    ), own + 2 * own * times - fewer


def _wages(draw: _Draw, who: str, other: str, things: str) -> tuple[str, int]:
    rate, hours, days, spent = draw(8, 20), draw(3, 8), draw(3, 6), draw(10, 60)
    return (
        f"{who} earns ${rate} an hour in {other}'s shop and works {hours} hours a day for {days} days. "
        f"Then {who} spends ${spent} on {things}. How many dollars are left?"
    ), rate * hours * days - spent


def _sharing(draw: _Draw, who: str, other: str, things: str) -> tuple[str, int]:
    friends, share, kept, added = draw(3, 8), draw(6, 14), draw(2, 9), draw(3, 12)
    return (
        f"{who} finds {friends * share + kept - added} {things} and gets {added} more from {other}. {who} keeps "
        f"{kept} and shares the rest equally among {friends} friends. How many {things} does each friend get?"
    ), share


def _journey(draw: _Draw, who: str, other: str, things: str) -> tuple[str, int]:
    fast, first, slow, second, left = draw(12, 20), draw(2, 4), draw(3, 6), draw(2, 5), draw(2, 25)
    return (
        f"{who} must take some {things} to {other}, who lives {fast * first + slow * second + left} km away. "
        f"{who} cycles for {first} hours at {fast} km per hour, then walks for {second} hours at {slow} km per hour. "
        "How many km are still to go?"
    ), left


_TEMPLATES = (_boxes, _change, _together, _wages, _sharing, _journey)


def rows(split: str) -> list[dict[str, str]]:
    """The questions of a split. A question's own hash decides its split, so no two splits share one."""
    require_choice("split", split, SIZES)
    rng = random.Random(split)

    def draw(low: int, high: int) -> int:
        return low + int(rng.random() * (high - low + 1))  # random() alone is stable across Python releases

    answers: dict[str, int] = {}
    while len(answers) < SIZES[split]:
        who = draw(0, len(_NAMES) - 1)
        other = _NAMES[who - draw(1, len(_NAMES) - 1)]
        template = _TEMPLATES[len(answers) % len(_TEMPLATES)]
        question, answer = template(draw, _NAMES[who], other, _THINGS[draw(0, len(_THINGS) - 1)])
        if (stable_seed(question) % 5 == 0) == (split == "test"):
            answers[question] = answer
    return [{"question": question, "answer": str(answer)} for question, answer in answers.items()]
