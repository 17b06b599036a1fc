"""The published early exits: budget forcing (Muennighoff et al., 2025) and DEER (Yang et al., 2025)."""

from dataclasses import dataclass, replace
from enum import Enum
from statistics import fmean

from sophia_eval.reasoning.transcript import Transcript
from sophia_eval.steering.arms import Arm

DEER_CUE = "\n**Final Answer**\n\\boxed{"
DEER_CONFIDENCE = 0.95
LONGEST_TRIAL = 20  # tokens, after the cue
_MOST_TRIALS = 10


class Move(Enum):
    CAP = "close the thinking here, in the middle of a step"
    TRY = "set the new step aside, and ask for a trial answer"
    RESUME = "drop the trial answer, and go on with that step"
    EXIT = "drop both, and close the thinking"


@dataclass(frozen=True)
class Trial:
    """A trial answer on its way."""

    interrupted: Transcript
    kept: int  # tokens that it shares with the response
    text: str = ""
    probabilities: tuple[float, ...] = ()

    def after(self, chunk: str, probability: float) -> "Trial":
        return replace(self, text=self.text + chunk, probabilities=(*self.probabilities, probability))

    @property
    def over(self) -> bool:
        return self.text.count("}") > self.text.count("{") or len(self.probabilities) >= LONGEST_TRIAL


def next_move(arm: Arm, transcript: Transcript, max_tokens: int, trial: Trial | None, tried: int) -> Move | None:
    """For an arm whose newest token has just been pushed."""
    if trial:
        confidence = DEER_CONFIDENCE if arm.setting is None else arm.setting
        return (Move.EXIT if fmean(trial.probabilities) > confidence else Move.RESUME) if trial.over else None
    if not transcript.reasoning:
        return None
    if arm.condition == "budget" and len(transcript.tokens) >= (arm.setting or max_tokens // 2):
        return Move.CAP
    if arm.condition == "deer" and tried < _MOST_TRIALS and transcript.just_opened("Wait"):
        return Move.TRY
    return None
