"""When two questions are the same one, and when they are too alike for one to test a bank built on the other."""

import re
import unicodedata

from sophia_eval.hashing import digest

_FIRST_OPTION = re.compile(r"\n[^\S\n]*(?:Options:\s*|Answer Choices:\s*)?\(?A[).:]")
_LATER_OPTION = re.compile(r"(?<!\S)\(?[B-J][).:]")
# Punctuation differs between copies of a dataset. What stands between or before digits is arithmetic, and stays.
_MEANING = re.compile(r"[^\W_]|[+*/^=<>×÷]|(?<=\d)\.(?=\d)|[-−](?=\d)")


def question_hash(question: str) -> str:
    """A question's identity: its whole text, options included, spacing and case aside."""
    return digest("".join(question.casefold().split()))


def loose_key(question: str) -> str:
    """`stem` or `stem:options`, each a hash that survives other punctuation, and another layout or order of options."""
    stem, *rest = _FIRST_OPTION.split(question, maxsplit=1)
    options = sorted(_bare(option) for text in rest for option in _LATER_OPTION.split(text))
    return f"{digest(_bare(stem))}:{digest(options)[:8]}" if options else digest(_bare(stem))


def stem_key(question: str) -> str:
    """The key in banks of format 1. It leaves the options out."""
    return question_hash(_FIRST_OPTION.split(question, maxsplit=1)[0])


def stem_of(key: str) -> str:
    return key.partition(":")[0]


class KeySet:
    """Keys of questions. A question that is given without its options matches every one with its stem."""

    def __init__(self, keys: set[str]) -> None:
        self._keys, self._stems = keys, set(map(stem_of, keys))

    def __contains__(self, key: str) -> bool:
        return key in self._keys or key in self._stems or stem_of(key) in self._keys


def _bare(text: str) -> str:
    return "".join(_MEANING.findall("".join(unicodedata.normalize("NFKC", text).casefold().split())))
