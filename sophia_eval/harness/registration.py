"""Adding our model and tasks to lm-eval's own. Importing this loads neither torch nor a model."""

import functools
import inspect
import sys
from pathlib import Path
from typing import Any

from sophia_eval.errors import SophiaError


def register() -> None:
    """Do by hand what the start-up hook does."""
    register_model()
    register_tasks()
    wrap_evaluate()


def register_model() -> None:
    import lm_eval.models  # noqa: F401  (its own models must be in the registry first)
    from lm_eval.api.registry import model_registry

    if "sophia" not in model_registry:
        model_registry.register("sophia", target="sophia_eval.harness.model:SophiaLM")


def register_tasks() -> None:
    """Put our task folder among the defaults of every TaskManager. A user's `include_path` still wins."""
    from lm_eval.tasks.manager import TaskManager

    original = TaskManager.__init__
    if hasattr(original, "sophia"):
        return

    @functools.wraps(original)
    def with_our_tasks(
        self: Any,
        verbosity: Any = None,
        include_path: Any = None,
        include_defaults: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        from sophia_eval.store.files import package_data

        paths = [include_path] if isinstance(include_path, str | Path) else list(include_path or ())
        ours = [package_data("tasks")] if include_defaults else []
        original(self, verbosity, [*ours, *paths], include_defaults, *args, **kwargs)
        self.include_path = include_path

    with_our_tasks.sophia = True  # type: ignore[attr-defined]
    TaskManager.__init__ = with_our_tasks


def wrap_evaluate() -> None:
    """Let our model add to what lm-eval reports, whoever's task it is. Other models never get here."""
    from lm_eval import evaluator
    from lm_eval.api.model import CachingLM

    original, look_up = evaluator.evaluate, CachingLM.__getattr__
    if hasattr(original, "sophia"):
        return

    @functools.wraps(original)
    def with_our_rows(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
        model: Any = vars(arguments["lm"]).get("lm", arguments["lm"])  # within lm-eval's cache
        around = getattr(type(model), "around_evaluate", None)
        return around(model, original, arguments) if around else original(*args, **kwargs)

    def past_the_cache(cached: Any, name: str) -> Any:
        """lm-eval keys a response by its request alone. Our model keeps its own in the same database, by content."""
        own = name == "generate_until" and hasattr(type(cached.lm), "around_evaluate")
        return cached.lm.generate_until if own else look_up(cached, name)

    CachingLM.__getattr__ = past_the_cache
    with_our_rows.sophia = True  # type: ignore[attr-defined]
    evaluator.evaluate = with_our_rows


def under_lm_eval_command() -> bool:
    return "lm_eval._cli.run" in sys.modules


def shorten_our_errors() -> None:
    """Under the `lm_eval` command, end on our one line and not on a traceback."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if isinstance(error, SophiaError):
            print(f"sophia-eval: {error}", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    if under_lm_eval_command():
        sys.excepthook = hook
