"""Hashes of a user's own code, so that an edited method never gets the results of its old self.

Our own methods declare a version instead. Comments, docstrings and layout are no part of a hash.
"""

import ast
import hashlib
import inspect
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from sophia_eval.hashing import digest
from sophia_eval.store.migrations import RECIPE_FILES_OF_FORMAT_2

_LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
_OURS = Path(__file__).resolve().parents[1]


def code_version(kind: type) -> str:
    """A number that rises with the version of any of our classes among its parents, and a hash of the others' code."""
    return _code_version(kind)


@cache
def _code_version(kind: type) -> str:
    ours = [vars(each)["version"] for each in kind.__mro__ if _is_ours(each.__module__) and "version" in vars(each)]
    theirs = [each for each in kind.__mro__ if _is_theirs(each)]
    # A class from a notebook has no file, and may read any variable. Its results serve only while it lives.
    fileless = [uuid.uuid4().hex for each in theirs if _file(each.__module__) is None]
    own = [digest(modules_hash(each.__module__ for each in theirs), fileless)] if theirs else []
    return ".".join([str(1 + sum(version - 1 for version in ours)), *own])


def modules_hash(names: Iterable[str]) -> str:
    """Over these modules, and the user's own modules that they import."""
    return digest({name: _meaning(ast.parse(path.read_bytes())) for name, path in _with_imports(names).items()})


def function_hash(function: Any) -> str:
    """Over the file that defines it, which lm-eval loads under no importable name, and the user's modules beside it."""
    found, waiting = dict[Path, Any](), [Path(inspect.getfile(function)).resolve()]
    while waiting:
        if (path := waiting.pop()) not in found and path.is_file():
            found[path] = _meaning(ast.parse(path.read_bytes()))
            for name in () if _in_library(path) else _imports("", path):
                beside = path.parent / f"{name.replace('.', '/')}.py"
                waiting += filter(None, [beside if beside.is_file() else _file(name) if _is_users(name) else None])
    return digest(function.__qualname__, list(found.values()))


def fitted_by_this_code(source: str, kind: type) -> bool:
    """Whether a bank's record of the code that fitted it names this class as it is now."""
    own = source.rpartition(".")[2] == code_version(kind).rpartition(".")[2]
    return own or source == _hash_in_format_2(kind)


def _hash_in_format_2(kind: type) -> str:
    """It was taken over whole files, ours among them."""
    modules = [each.__module__ for each in kind.__mro__]
    theirs = _with_imports(each.__module__ for each in kind.__mro__ if _is_theirs(each))
    hashes = {name: RECIPE_FILES_OF_FORMAT_2[name] for name in modules if name in RECIPE_FILES_OF_FORMAT_2}
    return digest(hashes | {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in theirs.items()})


def _with_imports(names: Iterable[str]) -> dict[str, Path]:
    found, waiting = dict[str, Path](), list(names)
    while waiting:
        name = waiting.pop()
        if name not in found and (path := _file(name)):
            found[name] = path
            if _is_users(name):
                waiting += filter(_is_users, _imports(name, path))
    return found


def _meaning(node: Any) -> Any:
    """A syntax tree as JSON. Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return [
            _meaning(each) for each in node if not (isinstance(each, ast.Expr) and type(each.value) is ast.Constant)
        ]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _meaning(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
    return [type(node).__name__, fields]


def _file(module: str) -> Path | None:
    """Also of a module that a method imports only when it runs."""
    name = getattr(sys.modules.get(module), "__file__", None)
    parent = module.rpartition(".")[0]
    if module not in sys.modules and (not parent or _is_users(parent)):
        with suppress(ImportError, ValueError):
            name = getattr(find_spec(module), "origin", None)
    return Path(name).resolve() if name and name.endswith(".py") and Path(name).exists() else None


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "sophia_eval"


def _is_theirs(kind: type) -> bool:
    return not _is_ours(kind.__module__) and kind.__module__.partition(".")[0] not in sys.stdlib_module_names


def _is_users(module: str) -> bool:
    path = _file(module)
    return path is not None and not _in_library(path)


def _in_library(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in (*_LIBRARIES, _OURS))


def _imports(module: str, path: Path) -> Iterator[str]:
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level * bool(package) + (node.module or ""), package)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))
