"""What a run shows, in a sentence or two. "Clearly" always means that a paired 95% interval leaves out zero."""

from collections.abc import Sequence

from sophia_eval.report.measures import Measure, measure
from sophia_eval.report.standings import Entrant, HitRate, Standing
from sophia_eval.report.table import listed, number


def findings(found: Sequence[Standing]) -> list[str]:
    """A paragraph for each model and dataset."""
    answered = [_of_answers(each) for each in found if each.entrants]
    return answered + [_of_hit_rate(each, rate) for each in found if not each.entrants for rate in each.hit_rates]


def against_greedy(entrant: Entrant, greedy: Entrant, called: str) -> str:
    saved, low, high = entrant.saved(greedy)
    if low > 0:
        tokens = f"takes {saved:.0%} fewer tokens than greedy ({low:.0%} to {high:.0%})"
    elif high < 0:
        tokens = f"takes {-saved:.0%} more tokens than greedy ({-high:.0%} to {-low:.0%})"
    else:
        tokens = f"does not clearly change the tokens ({-saved:+.0%}, between {-high:+.0%} and {-low:+.0%})"
    if not (entrant.accuracy.k or greedy.accuracy.k):
        return f"{called} {tokens}, and like greedy gets no answer right"
    return f"{called} {tokens}, and {change(entrant.of('acc', greedy), 'accuracy')}"


def change(found: Measure, what: str) -> str:
    verb = "raises" if found.low > 0 else "lowers" if found.high < 0 else "does not clearly change"
    value, low, high = (number(100 * each, 1, signed=True) for each in (found.value, found.low, found.high))
    return f"{verb} {what} ({value} points, between {low} and {high})"


def _of_answers(standing: Standing) -> str:
    greedy, where = standing.greedy, f"With {standing.model} on {standing.questions} {standing.dataset} questions"
    if (standing.run.setup.sampling or {}).get("temperature"):
        where += ", sampled, so that greedy means unsteered"
    others = [each for each in standing.ranked() if each is not greedy]
    if not (greedy and others):
        best = standing.ranked()[0]
        return f"{where}, {best.name} gets {best.accuracy.value:.1%} right, in {best.tokens.value:.0f} tokens each."
    plain = [each.result for each in greedy.answers]
    idle = [each for each in others if not each.of("steered").value and [one.result for one in each.answers] == plain]
    methods = [each for each in others if not each.is_control]
    acting = [each for each in methods or others if each not in idle]
    if not acting:
        names = listed(each.name for each in methods or others)
        return f"{where}, {names} changed the length or the verdict of no response."
    best = next((each for each in acting if each.arm.steers), acting[0])
    first = f"{where}, {against_greedy(best, greedy, best.name)}."
    tried = [each for each in methods if (each.arm.method, each.arm.control) == (best.arm.method, best.arm.control)]
    if len({tuple(one.result for one in each.answers) for each in tried}) > 1:
        first = f"{first[:-1]}: the best of its {len(tried)} settings, chosen on these same questions."
    if stronger := standing.beaten_by(best):
        return f"{first} It is clearly beaten by {listed(each.name for each in stronger)}."
    controls = standing.controls_of(best)
    if level := [each for each in controls if not best.beats(each)]:
        return f"{first} It does not clearly beat its {' or '.join(each.arm.control for each in level)} control."
    beaten = " and its ".join(each.arm.control for each in controls)
    return f"{first} It clearly beats its {beaten} control." if controls else first


def _of_hit_rate(standing: Standing, rate: HitRate) -> str:
    condition, rows = list(rate.replays.items())[-1]
    where = f"With {standing.model} on {len(rows)} {standing.dataset} prefixes"
    greedy = rate.replays.get("greedy") if condition == "sophia" else None
    found = measure("hit_rate", rows, greedy)
    assert found
    if greedy:
        return f"{where}, {rate.name} {change(found, 'the hit rate')}."
    return f"{where}, the hit rate of {rate.name} under {condition} is {found.value:.1%}."
