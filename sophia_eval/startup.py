"""Makes `--model sophia` and the `sophia_*` tasks known to lm-eval 0.4.13, which has no plug-in discovery.

`sophia_eval.pth` imports this at every interpreter start. It only puts a finder on `sys.meta_path`, and nothing
more happens until lm-eval itself is imported. Set SOPHIA_NO_HOOK=1 to turn it off.
"""

import os
import sys

_WATCHED = {
    "lm_eval.models": "register_model",
    "lm_eval.tasks.manager": "register_tasks",
    "lm_eval.evaluator": "wrap_evaluate",
}


class _AfterImport:
    """Registers once a watched module has run: any earlier, and lm-eval would skip loading its own models."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in _WATCHED:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)  # type: ignore[arg-type]
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_register(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                from sophia_eval.harness import registration

                getattr(registration, _WATCHED[name])()

            spec.loader.exec_module = execute_then_register  # type: ignore[method-assign]
        return spec


if os.environ.get("SOPHIA_NO_HOOK", "0") in ("", "0"):
    sys.meta_path.insert(0, _AfterImport())  # type: ignore[arg-type]
