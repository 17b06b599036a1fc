"""The `sophia-eval` command line: arguments and printing, and one line for each fault."""

import sys
from collections.abc import Sequence

from sophia_eval.cli.arguments import make_parser
from sophia_eval.errors import SophiaError

_FAULT = 2


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = make_parser().parse_args(argv)
        return arguments.handler(arguments) or 0
    except SophiaError as error:
        print(f"sophia-eval: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return _FAULT
    except KeyboardInterrupt:
        print("sophia-eval: interrupted: the same command resumes", file=sys.stderr)
        return 130
