"""The `sophia-eval` command line: arguments and printing, and one line for each fault."""

import os
import sys
from collections.abc import Sequence

from sophia_eval.cli.arguments import make_parser
from sophia_eval.errors import SophiaError

_FAULT = 2


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = make_parser().parse_args(argv)
        code = arguments.handler(arguments) or 0
        sys.stdout.flush()
        return code
    except SophiaError as error:
        print(f"sophia-eval: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return _FAULT
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("sophia-eval: interrupted: the same command resumes", file=sys.stderr)
        return 130
