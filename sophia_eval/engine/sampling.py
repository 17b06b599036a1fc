"""Choosing the next tokens of a whole batch, with transformers' logits processors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper

from sophia_eval.reasoning.states import Array
from sophia_eval.steering.arms import Sampling
from sophia_eval.steering.turn import Draw

_GREEDY = Draw(Sampling())
_UNITS = 2**40  # in a probability of one. Whole numbers add up to the same sum in any order, and so in any batch


@dataclass(slots=True)
class Ask:
    """What a line of text needs from its next logits."""

    draws: list[Draw]  # for each of its arms
    forced: int | None = None
    weighs: bool = False  # it wants the probability of its first arm's token
    used: Array | None = None  # its distinct tokens, where an arm has a repetition penalty
    room: int = 0  # how many tokens it may still write after the next
    is_plain: bool = False  # all that it needs is the likeliest token

    def __post_init__(self) -> None:
        self.is_plain = self.forced is None and not self.weighs and self.draws.count(_GREEDY) == len(self.draws)


class Chosen(NamedTuple):
    tokens: list[int]  # for each arm
    probability: float = 1.0


def likeliest(logits: Tensor) -> list[int]:
    """On a CPU, NumPy's argmax is vectorised and torch's is not."""
    return (logits.float().numpy() if logits.device.type == "cpu" else logits).argmax(-1).tolist()


def choose(logits: Sequence[Tensor], asks: Sequence[Ask]) -> list[Chosen]:
    """For each line. Arms with the same settings are drawn together on the device, each distinct draw once."""
    groups: dict[tuple[object, ...], dict[tuple[int, float], list[int]]] = defaultdict(lambda: defaultdict(list))
    tokens = [[ask.forced or 0] * len(ask.draws) for ask in asks]
    for line, ask in enumerate(asks):
        for arm, (sampling, bias, chance) in enumerate(ask.draws) if ask.forced is None else ():
            groups[sampling, bias][line, chance].append(arm)
    for (sampling, bias), members in groups.items():  # type: ignore[assignment]
        lines, chances = zip(*members, strict=True)
        scores = torch.stack([logits[line] for line in lines]).float()
        scores = _adjusted(scores, sampling, bias, [asks[line].used for line in lines])
        found = _drawn(scores, sampling, chances) if sampling.temperature else likeliest(scores)
        for line, arms, token in zip(lines, members.values(), found, strict=True):
            for arm in arms:
                tokens[line][arm] = token
    weighed: dict[int, float] = {}
    if weighing := [line for line, ask in enumerate(asks) if ask.weighs]:
        shares = torch.stack([logits[line] for line in weighing]).float().softmax(-1)
        weighed.update(
            zip(weighing, shares[range(len(shares)), [tokens[line][0] for line in weighing]].tolist(), strict=True)
        )
    return [Chosen(own, weighed.get(line, 1.0)) for line, own in enumerate(tokens)]


def _adjusted(
    scores: Tensor, sampling: Sampling, bias: Sequence[tuple[int, float]], used: Sequence[Array | None]
) -> Tensor:
    """By the penalty and the bias, in the order of `generate`."""
    if sampling.repetition_penalty != 1:
        rows = [each for each in used if each is not None]
        padded = np.repeat([[each[0]] for each in rows], max(map(len, rows)), axis=1)  # with a token of the row's own
        for row, each in zip(padded, rows, strict=True):
            row[: len(each)] = each
        penalise = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
        scores = penalise(torch.from_numpy(padded).to(scores.device), scores)
    if bias:
        tokens, amounts = (torch.tensor(each, device=scores.device) for each in zip(*bias, strict=True))
        scores = scores.index_add(1, tokens, amounts.float().expand(len(scores), -1))
    return scores


def _drawn(scores: Tensor, sampling: Sampling, chances: Sequence[float]) -> list[int]:
    """Each row brings its own random number, so its text does not depend on the rest of the batch."""
    scores = scores / sampling.temperature
    scores = TopKLogitsWarper(int(sampling.top_k))(None, scores) if sampling.top_k else scores
    weights = (scores.softmax(-1) * _UNITS).long()
    if sampling.top_p < 1:  # tokens that tie with the last one needed are all kept
        ranked = weights.topk(min(sampling.top_k, scores.shape[1]))[0] if sampling.top_k else _descending(weights)
        needed = torch.searchsorted(ranked.cumsum(-1), _part(weights.sum(-1, keepdim=True), sampling.top_p))
        weights *= weights >= ranked.gather(1, needed.clamp(max=ranked.shape[1] - 1))
    if sampling.min_p:
        weights *= MinPLogitsWarper(sampling.min_p)(None, scores).isfinite()
    below = weights.cumsum(-1)
    points = _part(below[:, -1:], torch.tensor(chances, dtype=torch.float64)[:, None])
    return torch.searchsorted(below, points, right=True).flatten().tolist()


def _descending(weights: Tensor) -> Tensor:
    """On a CPU, NumPy's sort is vectorised and torch's is not."""
    if weights.device.type == "cpu":
        return torch.from_numpy(np.sort(weights.numpy())).flip(-1)
    return weights.sort(descending=True)[0]


def _part(totals: Tensor, share: Tensor | float) -> Tensor:
    """One number for each row is worked out on the host, since Apple's GPUs have no float64."""
    return (totals.cpu().double() * share).long().to(totals.device)
