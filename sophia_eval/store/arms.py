"""An arm as a run stores it, and the one name that it has in every table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sophia_eval.hashing import digest

_IDLE_WITHOUT_CONTROL = ("seed",)  # a recipe's random control has it, and the recipe itself does not


@dataclass(frozen=True)
class StoredArm:
    """A method with every setting that it uses filled in."""

    method: str  # as it is given to `run`: a name, or `module:Class`
    title: str  # as tables call it
    version: str = "1"
    settings: dict[str, Any] = field(default_factory=dict)
    control: str = ""  # empty for a baseline
    fitted: str = ""  # the hash of the recipe's part of its bank
    # The rest describe it, and decide none of its responses.
    main: str = ""  # the setting that its name always shows
    bank: str = ""  # the hash of the whole bank
    transferred_from: str | None = None  # the bank's dataset, if the run has another, or another prompt
    states: int = 0
    prefixes: str = ""  # the hash of the prefixes that it replayed
    goal: str = ""  # what a hit is
    cautions: tuple[str, ...] = ()  # why its vectors may be noise
    about: str = ""
    paper: str = ""
    outside: bool = False  # its responses were decoded by another system. `fitted` is then their hash

    @property
    def identity(self) -> str:
        return digest(self.method, self.version, self.settings, self.control, self.fitted, self.outside)

    @property
    def steers(self) -> bool:
        """It is a recipe itself, and none of its controls."""
        return self.control == "sophia"

    def goes_with(self, other: "StoredArm") -> bool:
        """Whether both are conditions of one recipe, with no setting in which they differ."""
        shared = self.settings.keys() & other.settings.keys() - {*_IDLE_WITHOUT_CONTROL}
        same = (self.method, self.version, self.fitted) == (other.method, other.version, other.fitted)
        return same and bool(self.control) and all(self.settings[name] == other.settings[name] for name in shared)


GREEDY = StoredArm("greedy", "greedy", about="The model with no intervention.")


def names(arms: Sequence[StoredArm]) -> list[str]:
    """Each arm's method, then any control, then whatever tells it from another arm of that method.

    Example:
        >>> paper = [StoredArm("paper", "paper", settings={"alpha": alpha}, control="sophia") for alpha in (0.1, 0.2)]
        >>> names([GREEDY, *paper, StoredArm("budget", "budget", settings={"cap": 64}, main="cap")])
        ['greedy', 'paper@alpha=0.1', 'paper@alpha=0.2', 'budget:64']
    """
    return [name(arm, arms) for arm in arms]


def name(arm: StoredArm, among: Sequence[StoredArm], control: str | None = None) -> str:
    """With `control`, the name that it would have under that one."""

    def facts(each: StoredArm) -> dict[str, Any]:
        return each.settings | {"class": each.method, "version": each.version, "bank": each.fitted[:6]}

    own, rivals = facts(arm), [facts(each) for each in among if (each.title, each.outside) == (arm.title, arm.outside)]
    control = arm.control if control is None else control
    mains = {each.main for each in among if each.title == arm.title}
    varied = [key for key in own if key not in mains and any(rival.get(key, own[key]) != own[key] for rival in rivals)]
    parts = [
        arm.title,
        f":{own[arm.main]}" if arm.main else "",
        f"/{control}" if control not in ("", "sophia") else "",
        *(f"@{key}={own[key]}" for key in varied if control == arm.control or key not in _IDLE_WITHOUT_CONTROL),
        f" (bank of {arm.transferred_from})" if arm.transferred_from else "",
        "†" * arm.outside,
    ]
    return "".join(parts)
