"""Whether two LaTeX answers are equal, by math-verify, in bounded time and from any thread.

sympy can spend hours inside one C call, where no signal or thread can stop it. So it runs in a child process that
ends itself at the deadline.
"""

import atexit
import faulthandler
import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress

from sophia_eval.errors import SophiaError

_SECONDS = 5
_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[str]] = {}  # by parent, so that a forked process starts its own


def equivalent(answer: str, gold: str) -> bool:
    with _lock:
        worker = _workers.get(os.getpid())
        if worker is None or worker.poll() is not None:
            worker = _workers[os.getpid()] = _start()
        assert worker.stdin and worker.stdout
        print(json.dumps([answer, gold]), file=worker.stdin, flush=True)
        verdict = worker.stdout.readline()
        if not verdict:
            _stop()
        return verdict == "True\n"


def _start() -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    worker = subprocess.Popen(
        [sys.executable, "-m", __name__], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
    )
    if not worker.stdout or worker.stdout.readline() != "True\n":
        raise SophiaError("math-verify cannot compare 1/2 with 0.5 here, so no score is safe: reinstall math-verify")
    return worker


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.kill()
        worker.communicate()


def _serve() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    def compare(answer: str, gold: str) -> bool:
        # Boxed, because math-verify misreads bare LaTeX such as 3\sqrt{13}.
        sides = [
            parse(f"\\boxed{{{side}}}", [LatexExtractionConfig()], parsing_timeout=None) for side in (gold, answer)
        ]
        # It compares numbers to a fixed number of decimal places, at which all very small ones are equal.
        values = [abs(side[0]) for side in sides if side and getattr(side[0], "is_number", False)]
        with suppress(TypeError, ValueError):
            if len(values) == 2 and max(values) < 1e-4 and abs(values[0] - values[1]) > max(values) / 1000:
                return False
        return bool(verify(*sides, timeout_seconds=None))

    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    print(compare("\\frac{1}{2}", "0.5"), file=replies, flush=True)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(_SECONDS, exit=True)
        verdict = compare(*json.loads(line))
        faulthandler.cancel_dump_traceback_later()
        print(verdict, file=replies, flush=True)


if __name__ == "__main__":
    _serve()
