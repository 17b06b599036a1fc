"""What a run shows, in a sentence or two. "Clearly" always means that a paired 95% interval leaves out zero."""

from collections.abc import Sequence

from sophia_eval.report.measures import Measure, each_step, labels, measure
from sophia_eval.report.standings import Method, Standing, standings
from sophia_eval.store.records import Scores


def findings(runs: Sequence[Scores]) -> list[str]:
    """A paragraph for each model and dataset."""
    found = [_of_answers(each) for each in standings(runs)]
    steps = [step for step in each_step(runs) if step.replays and not step.answers]
    return found + list(map(_of_hit_rate, steps, labels(steps)))


def against_greedy(method: Method, greedy: Method, called: str) -> str:
    saved, low, high = method.saved(greedy)
    if low > 0:
        tokens = f"takes {saved:.0%} fewer tokens than greedy ({low:.0%} to {high:.0%})"
    elif high < 0:
        tokens = f"takes {-saved:.0%} more tokens than greedy ({-high:.0%} to {-low:.0%})"
    else:
        tokens = f"does not clearly change the tokens ({-saved:+.0%}, between {-high:+.0%} and {-low:+.0%})"
    return f"{called} {tokens}, and {_change(method.measure('acc', greedy), 'accuracy')}"


def listed(methods: Sequence[Method]) -> str:
    *others, last = [each.name for each in methods] or ["none"]
    return f"{', '.join(others)} and {last}" if others else last


def _change(found: Measure, what: str) -> str:
    verb = "raises" if found.low > 0 else "lowers" if found.high < 0 else "does not clearly change"
    value, low, high = (f"{round(100 * each, 1) + 0.0:+.1f}" for each in (found.value, found.low, found.high))
    return f"{verb} {what} ({value} points, between {low} and {high})"


def _of_answers(standing: Standing) -> str:
    (model, dataset), greedy = standing.subject, standing.greedy
    where = f"With {model} on {standing.questions} {dataset} questions"
    if (standing.runs[0].settings.sampling or {}).get("temperature"):
        where += ", sampled, so that greedy means unsteered"
    others = [each for each in standing.ranked() if each is not greedy]
    steered = [each for each in others if each.condition == "sophia"]
    if not (greedy and others):
        best = standing.ranked()[0]
        return f"{where}, {best.name} gets {best.accuracy.value:.1%} right, in {best.tokens.value:.0f} tokens each."
    best = (steered or others)[0]
    first = f"{where}, {against_greedy(best, greedy, best.name)}."
    if len(steered) > 1:
        first = f"{first[:-1]}: the best of {len(steered)} settings, chosen on these same questions."
    if stronger := standing.beaten_by(best):
        return f"{first} It is clearly beaten by {listed(stronger)}."
    rivals = [each for each in others if steered and each.recipe == best.recipe and each.is_control]
    if level := [each for each in rivals if not best.beats(each)]:
        return f"{first} It does not clearly beat its {' or '.join(each.condition for each in level)} control."
    beaten = " and its ".join(each.condition for each in rivals)
    return f"{first} It clearly beats its {beaten} control." if rivals else first


def _of_hit_rate(run: Scores, recipe: str) -> str:
    settings = run.settings
    pooled = [each for each in measure([run]) if each.name == "hit_rate" and each.state is None]
    where = f"With {settings.model_label} on {pooled[0].n} {settings.dataset} prefixes"
    if change := next((each for each in pooled if (each.condition, each.versus) == ("sophia", "greedy")), None):
        return f"{where}, {recipe} {_change(change, 'the hit rate')}."
    return f"{where}, the hit rate of {pooled[0].condition} is {pooled[0].value:.1%}."
