"""A hash of a recipe's code, so that an edited recipe never gets the results of its old self."""

import ast
import hashlib
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from sophia_eval.bank.recipes import BaseRecipe
from sophia_eval.hashing import digest

_LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
_OURS = Path(__file__).resolve().parents[1]


@cache
def source_hash(recipe: type[BaseRecipe]) -> str:
    """Over the files that define a recipe and its parents, and the user's own modules that those import."""
    kinds = [kind for kind in recipe.__mro__ if issubclass(kind, BaseRecipe)]
    # A class from a notebook has no file, and may read any variable. Its results serve only while it lives.
    parts = {kind.__qualname__: uuid.uuid4().bytes for kind in kinds if _file(kind.__module__) is None}
    waiting = [kind.__module__ for kind in kinds]
    while waiting:
        name = waiting.pop()
        if name not in parts and (path := _file(name)):
            parts[name] = path.read_bytes()
            if _is_users(name):
                waiting += filter(_is_users, _imports(name, path))
    return digest({name: hashlib.sha256(code).hexdigest() for name, code in parts.items()})


def _file(module: str) -> Path | None:
    """Also of a module that a method imports only when it runs."""
    name = getattr(sys.modules.get(module), "__file__", None)
    parent = module.rpartition(".")[0]
    if module not in sys.modules and (not parent or _is_users(parent)):
        with suppress(ImportError, ValueError):
            name = getattr(find_spec(module), "origin", None)
    return Path(name).resolve() if name and name.endswith(".py") and Path(name).exists() else None


def _is_users(module: str) -> bool:
    path = _file(module)
    return path is not None and not any(path.is_relative_to(folder) for folder in (*_LIBRARIES, _OURS))


def _imports(module: str, path: Path) -> Iterator[str]:
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))
