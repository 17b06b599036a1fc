"""Each kind of stored folder has a format number of its own, and a migration from each earlier number."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sophia_eval.errors import SophiaError
from sophia_eval.store import files, migrations

Json = dict[str, Any]
Hook = Callable[[Json], object]  # may put a smaller thing in the place of each object as it is parsed


@dataclass(frozen=True)
class Format:
    maker: str  # the command that writes such a folder
    upgrades: tuple[Callable[[Json], Json], ...]  # the first takes format 1 to 2

    @property
    def version(self) -> int:
        return len(self.upgrades) + 1

    def head(self, value: Mapping[str, Any]) -> Json:
        return {"format": self.version, **value}

    def read(self, path: Path, hook: Hook | None = None) -> tuple[Json, int]:
        """A folder's JSON head just as it is stored, and its format number."""
        if not path.is_file():
            raise SophiaError(
                f"{path.parent} has no {path.name}: name a folder that `sophia-eval {self.maker}` has finished"
            )
        with files.parsing(path):
            return self.unpacked(path, json.loads(path.read_text("utf-8-sig"), object_hook=hook))

    def unpacked(self, path: Path, stored: Json) -> tuple[Json, int]:
        version = stored.pop("format")
        if version > self.version:
            raise SophiaError(
                f"{path} has format {version}, and this release reads {self.version}: upgrade sophia-eval"
            )
        return stored, version

    def upgrade(self, stored: Json, version: int) -> Json:
        for upgrade in self.upgrades[version - 1 :]:
            stored = upgrade(stored)
        return stored

    def load(self, path: Path, hook: Hook | None = None) -> Json:
        """A head that `save` wrote, checked against its hash and brought up to date. Format 1 gave these no hash."""
        stored, version = self.read(path, hook)
        with files.parsing(path):
            return self.upgrade(files.verified(stored) if version > 1 else stored, version)

    def encode(self, value: Mapping[str, Any], indent: int | None = None) -> bytes:
        return files.json_bytes(self.head(files.hashed(value)), indent)

    def save(self, path: Path, value: Mapping[str, Any], indent: int | None = None) -> None:
        files.write_bytes(path, self.encode(value, indent))


TRACES = Format("collect", (migrations.traces_1_to_2,))
BANK = Format("build", (migrations.bank_1_to_2, migrations.bank_2_to_3))
RUN = Format("run", (migrations.run_1_to_2, migrations.run_2_to_3))
RECORD = Format("record", (migrations.record_1_to_2, migrations.run_2_to_3))
ANALYSIS = Format("analyze", ())
REPORT = Format("report", ())
