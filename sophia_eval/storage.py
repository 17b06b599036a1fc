"""Files that survive a kill, a full disk and a second process."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import filelock
from pydantic import TypeAdapter, ValidationError

from sophia_eval.errors import SophiaError, first_line

T = TypeVar("T")

FORMAT = 1
_PARTIAL = ".sophia-partial"
_LOCK = ".lock"


def digest(*parts: object) -> str:
    """A hash of JSON values that is the same in every process and release."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def stable_seed(*parts: object) -> int:
    return int(digest(*parts), 16) >> 1


def package_data(name: str) -> Path:
    """The `tasks` or `bank` folder, in an installed wheel or in a checkout."""
    root = Path(__file__).parent.parent
    return (root / "sophia_eval_data" if (root / "sophia_eval_data").is_dir() else root) / name


def write_files(files: Mapping[Path, bytes]) -> None:
    """Replace files, each whole and in their order, once all of them are safely on disk."""
    partials = {path: path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}") for path in files}
    try:
        for path, partial in partials.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(files[path])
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


def json_bytes(value: object, indent: int | None = None) -> bytes:
    return json.dumps(value, indent=indent, allow_nan=False).encode() + b"\n"


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    write_bytes(path, json_bytes(value, indent))


@contextmanager
def reading(path: Path) -> Iterator[None]:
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


def read_json(path: Path, shape: TypeAdapter[T]) -> T:
    with reading(path):
        return shape.validate_python(json.loads(path.read_bytes()))


def read_manifest(path: Path, maker: str) -> dict[str, Any]:
    """The versioned head of a stored folder. `maker` is the command that writes one."""
    if not path.is_file():
        raise SophiaError(f"{path.parent} has no {path.name}: name a folder that `sophia-eval {maker}` has finished")
    with reading(path):
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = manifest.pop("format")
        if version > FORMAT:
            raise SophiaError(f"{path} has format {version}, and this release reads {FORMAT}: upgrade sophia-eval")
    return manifest


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    return ", ".join(f"{key}: {old.get(key)!s:.60} against {new.get(key)!s:.60}" for key in keys)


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


def claim(manifest: Path, settings: Mapping[str, Any], owned: tuple[str, ...], overwrite: bool) -> None:
    """Start a locked folder for these settings, or resume it. `owned` names what an overwrite may delete."""
    folder = manifest.parent
    wanted = json.loads(json.dumps(settings))
    if not manifest.exists():
        require_empty(folder)
    elif not (changed := differences(read_manifest(manifest, "collect"), wanted)):
        return
    elif not overwrite and any((folder / name).exists() for name in owned):  # a start that failed holds no claim
        raise occupied(folder, changed)
    # The manifest changes last, so a kill in between never leaves old work under new settings.
    for path in (folder / name for name in owned):
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
    write_json(manifest, {"format": FORMAT, **wanted}, indent=1)
