"""The steps of a finished response, as one arm saw them."""

from collections import Counter
from collections.abc import Sequence

from sophia_eval.reasoning.generation import Step
from sophia_eval.reasoning.steps import repeats
from sophia_eval.reasoning.transcript import Transcript
from sophia_eval.steering.controller import Controller


def steps(transcript: Transcript, controller: Controller, states: Sequence[int], length: int) -> list[Step]:
    """`length` is that of the text, which a stop string may have cut short."""
    sizes: Counter[int] = Counter()
    for piece in transcript.pieces:
        sizes[piece.step] += piece.end - piece.start
    overran, repeated = {piece.step for piece in transcript.pieces if piece.overran}, repeats(transcript.step_texts)
    return [
        Step(
            start=min(start, length),
            end=min(end, length),
            tokens=sizes[at],
            state=states[at] if at < len(states) else None,
            fired=at in controller.fired,
            steered=at in controller.steered,
            overran=at in overran,
            repeat=repeated[at],
        )
        for at, (start, end) in enumerate(transcript.spans)
    ]
