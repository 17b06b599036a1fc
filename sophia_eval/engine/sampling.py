"""Choosing a row's next token."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sophia_eval.errors import SophiaError


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy. The settings mean what they do in transformers' `generate`."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    banned: tuple[int, ...] = ()  # never chosen while reasoning
    seed: int = 0

    def __post_init__(self) -> None:
        sound = 0 <= self.temperature < math.inf and 0 < self.repetition_penalty < math.inf
        if not (sound and self.top_k >= 0 and 0 < self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise SophiaError(
                "sampling settings out of range: temperature and top_k are 0 or more, "
                "top_p and min_p at most 1, and repetition_penalty above 0"
            )


class Sampler:
    """Each row has its own random stream, so its text does not depend on the rest of the batch."""

    def __init__(self, sampling: Sampling, seed: int, context: list[int]) -> None:
        self._sampling = sampling
        self._random = torch.Generator().manual_seed(seed)
        self._used = set(context)
        self.greedy = not sampling.temperature and sampling.repetition_penalty == 1 and not sampling.banned

    def choose(self, logits: Tensor, reasoning: bool) -> int:
        settings = self._sampling
        scores = logits.to(torch.float32, copy=True)
        if settings.repetition_penalty != 1:
            used = torch.tensor(list(self._used), device=scores.device)
            old = scores[used]
            scores[used] = torch.where(old < 0, old * settings.repetition_penalty, old / settings.repetition_penalty)
        if reasoning and settings.banned:
            scores[list(settings.banned)] = -torch.inf
        token = self._draw(scores / settings.temperature) if settings.temperature else int(scores.argmax())
        self._used.add(token)
        return token

    def _draw(self, scores: Tensor) -> int:
        settings = self._sampling
        best, tokens = scores.topk(min(settings.top_k or len(scores), len(scores)))
        chance = best.softmax(-1).cpu()
        kept = (chance.cumsum(0) - chance < settings.top_p) & (chance >= settings.min_p * chance[0])
        return int(tokens[int(torch.multinomial(chance * kept, 1, generator=self._random))])
