"""Choosing the next tokens of a whole batch, with transformers' logits processors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from sophia_eval.steering.arms import Sampling
from sophia_eval.steering.turn import Draw

_GREEDY = Draw(Sampling())


@dataclass(frozen=True)
class Ask:
    """What a line of text needs from its next logits."""

    draws: list[Draw]  # for each of its arms
    forced: int | None = None
    weighs: bool = False  # it wants the probability of its first arm's token
    context: list[int] = field(default_factory=list)  # its tokens, where an arm has a repetition penalty
    room: int = 0  # how many tokens it may still write after the next

    @property
    def is_plain(self) -> bool:
        return self.forced is None and not self.weighs and all(draw == _GREEDY for draw in self.draws)


@dataclass(frozen=True)
class Chosen:
    tokens: list[int]  # for each arm
    probability: float = 1.0


def choose(logits: Sequence[Tensor], asks: Sequence[Ask]) -> list[Chosen]:
    """For each line. Arms with the same settings go through the processors together, each distinct draw once."""
    groups: dict[Draw, dict[tuple[int, Draw], None]] = defaultdict(dict)
    for line, ask in enumerate(asks):
        for draw in ask.draws if ask.forced is None else ():
            sampling = replace(draw.sampling, seed=0) if draw.sampling.seed else draw.sampling
            groups[Draw(sampling, draw.bias)][line, draw] = None
    drawn: dict[tuple[int, Draw], int] = {}
    for settings, members in groups.items():
        scores: Tensor | list[Tensor] = [logits[line] for line, _ in members]
        if processors := _processors(settings.sampling, settings.bias, logits[0].device):
            contexts = _contexts([asks[line] for line, _ in members], settings.sampling).to(logits[0].device)
            scores = processors(contexts, torch.stack(list(scores)).float())
        found = _drawn(scores, [draw.chance for _, draw in members]) if settings.sampling.temperature else _best(scores)
        drawn.update(zip(members, found, strict=True))

    def chosen(line: int, ask: Ask) -> Chosen:
        tokens = [drawn[line, draw] if ask.forced is None else ask.forced for draw in ask.draws]
        return Chosen(tokens, float(logits[line].float().softmax(-1)[tokens[0]]) if ask.weighs else 1.0)

    return [chosen(line, ask) for line, ask in enumerate(asks)]


@dataclass(frozen=True)
class _Bias:
    tokens: Tensor
    amounts: Tensor

    def __call__(self, contexts: Tensor, scores: Tensor) -> Tensor:
        return scores.index_add(1, self.tokens, self.amounts.expand(len(scores), -1))


def _processors(sampling: Sampling, bias: tuple[tuple[int, float], ...], device: torch.device) -> LogitsProcessorList:
    """In the order of `generate`."""
    processors = LogitsProcessorList()
    if sampling.repetition_penalty != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    if bias:
        tokens, amounts = (torch.tensor(each, device=device) for each in zip(*bias, strict=True))
        processors.append(_Bias(tokens, amounts.float()))
    if sampling.temperature:
        processors.append(TemperatureLogitsWarper(float(sampling.temperature)))
        processors += [TopKLogitsWarper(int(sampling.top_k))] if sampling.top_k else []
        processors += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
        processors += [MinPLogitsWarper(sampling.min_p)] if sampling.min_p else []
    return processors


def _contexts(lines: Sequence[Ask], sampling: Sampling) -> Tensor:
    """The tokens that each line has used. Only the penalty reads them, so a line is padded with one of its own."""
    used = [list(set(line.context)) if sampling.repetition_penalty != 1 else [0] for line in lines]
    width = max(map(len, used))
    return torch.tensor([row + row[:1] * (width - len(row)) for row in used])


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
