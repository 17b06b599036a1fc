"""Files that survive a kill, a full disk and a second process."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import filelock
from pydantic import TypeAdapter, ValidationError

from sophia_eval.errors import SophiaError, first_line
from sophia_eval.hashing import digest

T = TypeVar("T")

_PARTIAL = ".sophia-partial"
_LOCK = ".lock"
_STORED_NAMES = (
    "run.json",
    "results.json",
    "record.json",
    "answers.csv",
    "replays.csv",
    "bank.json",
    "traces.json",
    "complete.json",
)


def package_data(name: str) -> Path:
    """The `tasks` or `bank` folder, in an installed wheel or in a checkout."""
    root = Path(__file__).parents[2]
    return (root / "sophia_eval_data" if (root / "sophia_eval_data").is_dir() else root) / name


def write_files(files: Mapping[Path, bytes], durable: bool = True) -> None:
    """Replace files, each whole and in their order, once all are written. `durable` waits until they are on disk."""
    partials = {path: path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}") for path in files}
    try:
        for path, partial in partials.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(files[path])
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:
        for partial in filter(Path.exists, partials.values()):
            partial.unlink()
        raise SophiaError(f"cannot write {path} ({error.strerror}): mend that, then repeat the command") from error


def write_bytes(path: Path, data: bytes) -> None:
    write_files({path: data})


def write_output(path: Path, data: bytes) -> None:
    """A report, to a path that the user chose. It may replace an earlier report, but never what we have stored."""
    stored = path.name in _STORED_NAMES or path.parent.name in ("traces", "journal") or path.suffix == ".safetensors"
    if path.is_file() and (stored or re.search(r"_\d{4}-\d\d-\d\dT.*\.jsonl?$", path.name)):  # or lm-eval's output
        raise SophiaError(f"{path} holds results that would be lost: choose another file")
    write_bytes(path, data)


def json_bytes(value: object, indent: int | None = None) -> bytes:
    return json.dumps(value, indent=indent, allow_nan=False).encode() + b"\n"


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    write_bytes(path, json_bytes(value, indent))


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn any failure to parse a stored file into one line that names it."""
    try:
        yield
    except SophiaError:
        raise
    except Exception as error:
        cause = first_line(error)
        if isinstance(error, ValidationError):
            fault = error.errors()[0]
            cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        raise SophiaError(f"{path} is damaged ({cause}): restore it, or delete it and make it again") from error


def hashed(value: Mapping[str, Any]) -> dict[str, Any]:
    """The value as JSON holds it, with a hash of just that. A later field therefore never makes a file look damaged."""
    stored = json.loads(json.dumps(value))
    return stored | {"hash": digest(stored)}


def verified(stored: dict[str, Any]) -> dict[str, Any]:
    content = {key: value for key, value in stored.items() if key != "hash"}
    if stored.get("hash") != digest(content):
        raise ValueError("its contents do not match its hash")
    return content


def read_hashed(path: Path, shape: TypeAdapter[T]) -> T:
    with parsing(path):
        return shape.validate_python(verified(json.loads(path.read_bytes())))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Each setting that differs, with both values. Of a mapping, only the entries that differ. Empty if none does."""
    return ", ".join(_differences(*json.loads(json.dumps([old, new]))))


def _differences(old: dict[str, Any], new: dict[str, Any], within: str = "") -> Iterator[str]:
    for key in sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
        both = old.get(key), new.get(key)
        if all(isinstance(each, dict) for each in both):
            yield from _differences(old[key], new[key], f"{within}{key} ")
        else:
            shown = ("one" if isinstance(each, dict) else "none" if each is None else f"{each!r:.80}" for each in both)
            yield f"{within}{key}: {' against '.join(shown)}"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder against other processes. The operating system lets go when this one dies."""
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise SophiaError(f"another process is writing to {folder}: wait for it, or choose another folder") from None
    except OSError as error:
        raise SophiaError(f"cannot write to {folder} ({error.strerror}): choose another folder") from error
    try:
        for leftover in folder.rglob(f".*{_PARTIAL}"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def require_empty(folder: Path, but_for: str = "") -> None:
    if any(not entry.name.startswith(".") and entry.name != but_for for entry in folder.glob("*")):
        raise SophiaError(f"{folder} already holds other files: choose an empty or new --out")


def occupied(folder: Path, changed: str) -> SophiaError:
    return SophiaError(f"{folder} has other settings ({changed}): choose another --out, or pass --overwrite")


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
