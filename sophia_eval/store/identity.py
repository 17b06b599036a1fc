"""How stored files name a model."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelId:
    name: str  # a hub id, or `local:` and a folder's name
    fingerprint: str  # of the checkpoint
    revision: str | None = None
    sample: str | None = None  # a weaker fingerprint, of a few weights. Format 1 has it alone, in both places

    def same(self, other: "ModelId") -> bool:
        if self.sample and self.sample in (self.fingerprint, other.fingerprint):
            return self.sample == other.sample
        return self.fingerprint == other.fingerprint


def public_name(name: str) -> str:
    """A model's name for files that get shared: a folder's path stays private."""
    return f"local:{Path(name).resolve().name}" if Path(name).exists() else name
