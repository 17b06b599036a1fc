"""For the demo: a response that loops, the same one steered out of it, and a short table."""

import textwrap
from itertools import takewhile

from sophia_eval.report import markdown
from sophia_eval.report.findings import findings
from sophia_eval.report.standings import standings
from sophia_eval.report.table import Table, show
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Answer

_SHOWN = 420  # characters of each part


def story(run: Scores) -> str:
    arms = {name: [answer for answer in run.texts if answer.condition == name] for name in ("greedy", "finish")}
    greedy, steered = max(zip(*arms.values(), strict=True), key=lambda pair: _how_telling(*pair))
    words = zip(*(each.generation.text.split(" ") for each in (greedy, steered)), strict=False)
    shared = " ".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], words))
    parts = {
        "The question": greedy.question,
        "Both responses start alike": shared if len(shared) <= _SHOWN else f"...{shared[-_SHOWN:]}",
        f"Greedy goes on ({_ending(greedy)})": greedy.generation.text[len(shared) :],
        f"Steered, it goes on ({_ending(steered)})": steered.generation.text[len(shared) :],
    }
    [standing] = standings([run])
    rows = [[each.name, show(each.tokens, False), show(each.measure("truncated"), False)] for each in standing.entrants]
    table = Table(f"All {standing.questions} questions", ["Method", "Tokens", "Cut off %"], rows)
    told = [f"{title}:\n{_quoted(text)}\n" for title, text in parts.items()]
    return "\n".join([*told, markdown.table(table), *map(markdown.paragraph, findings([standing]))])


def _how_telling(greedy: Answer, steered: Answer) -> tuple[bool, bool, float]:
    freed = greedy.generation.truncated and not steered.generation.truncated
    return freed, steered.correct, greedy.generation.repeated


def _ending(answer: Answer) -> str:
    return f"{answer.verdict}, {answer.generation.tokens} tokens"


def _quoted(text: str) -> str:
    """With nothing in it that a terminal would obey."""
    plain = "".join(letter if letter.isprintable() else " " for letter in text)
    lines = textwrap.wrap(textwrap.shorten(plain, _SHOWN + 4, placeholder=" ..."), markdown.TERMINAL - 4)
    return "\n".join(f"    {line}" for line in lines)
