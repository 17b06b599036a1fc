"""Choosing the next tokens of a whole batch, with transformers' logits processors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from sophia_eval.steering.arms import Sampling
from sophia_eval.steering.turn import Draw


@dataclass(frozen=True)
class Choice:
    """A line of text, whose arms each need a token."""

    logits: Tensor  # [vocabulary]
    context: list[int]
    draws: list[Draw]


def choose(choices: Sequence[Choice]) -> list[list[int]]:
    """[line][arm]. Arms with the same settings go through the processors together, each distinct draw once."""
    groups: dict[Draw, dict[tuple[int, Draw], None]] = defaultdict(dict)
    for line, choice in enumerate(choices):
        for draw in choice.draws:
            groups[Draw(replace(draw.sampling, seed=0) if draw.sampling.seed else draw.sampling, draw.banned)][
                line, draw
            ] = None
    tokens: dict[tuple[int, Draw], int] = {}
    for settings, members in groups.items():
        lines = [choices[line] for line, _ in members]
        scores: Tensor | list[Tensor] = [line.logits for line in lines]
        if processors := _processors(settings.sampling, settings.banned, lines[0].logits.device):
            scores = processors(_contexts(lines, settings.sampling), torch.stack(list(scores)).float())
        chances = [draw.chance for _, draw in members]
        tokens.update(
            zip(members, _drawn(scores, chances) if settings.sampling.temperature else _best(scores), strict=True)
        )
    return [[tokens[line, draw] for draw in choice.draws] for line, choice in enumerate(choices)]


def _processors(sampling: Sampling, banned: tuple[int, ...], device: torch.device) -> LogitsProcessorList:
    """In the order of `generate`."""
    processors = LogitsProcessorList()
    if sampling.repetition_penalty != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    if banned:
        processors.append(SuppressTokensLogitsProcessor(banned, device))
    if sampling.temperature:
        processors.append(TemperatureLogitsWarper(float(sampling.temperature)))
        processors += [TopKLogitsWarper(int(sampling.top_k))] if sampling.top_k else []
        processors += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
        processors += [MinPLogitsWarper(sampling.min_p)] if sampling.min_p else []
    return processors


def _contexts(lines: Sequence[Choice], sampling: Sampling) -> Tensor:
    """The tokens that each line has used. Only the penalty reads them, so a line is padded with one of its own."""
    used = [list(set(line.context)) if sampling.repetition_penalty != 1 else [0] for line in lines]
    width = max(map(len, used))
    return torch.tensor([row + row[:1] * (width - len(row)) for row in used], device=lines[0].logits.device)


def _best(scores: Tensor | list[Tensor]) -> list[int]:
    """On a CPU, NumPy's argmax is vectorised and torch's is not."""
    if scores[0].device.type == "cpu":
        return [int(row.float().numpy().argmax()) for row in scores]
    return torch.stack(list(scores)).argmax(-1).tolist()


def _drawn(scores: Tensor | list[Tensor], chances: list[float]) -> list[int]:
    """Each row brings its own random number, so its text does not depend on the rest of the batch."""
    below = torch.stack(list(scores)).softmax(-1).cpu().cumsum(-1, dtype=torch.float64)
    points = torch.tensor(chances, dtype=torch.float64)[:, None] * below[:, -1:]
    return torch.searchsorted(below, points, right=True).flatten().tolist()
