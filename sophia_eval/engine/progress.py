"""A progress bar that counts tokens, since a response can take minutes."""

from collections.abc import Sequence

from tqdm import tqdm

_FORMAT = "{l_bar}{bar}| {n_fmt} of about {total_fmt} tokens{postfix} [{elapsed}<{remaining}, {rate_noinv_fmt}]"


class Progress:
    """`budgets` are the most tokens that each item can take, besides those `given`.

    Once some have ended, the total is estimated from them.
    """

    def __init__(self, label: str | None, budgets: Sequence[int], items: str = "responses", given: int = 0) -> None:
        self._items, self._count, self._ended = items, len(budgets), 0
        self._most = sum(budgets) + given
        self._bar = tqdm(
            desc=label,
            total=self._most,
            unit=" tokens",
            unit_scale=True,
            bar_format=_FORMAT,
            postfix=f"0/{self._count} {items}",
            mininterval=1,
            miniters=1,
            smoothing=0.05,
            disable=not (label and budgets),
        )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, tokens: int) -> None:
        if not self._bar.disable:
            done = self._bar.n + tokens
            # Tokens of unfinished items count too. Those that end first are the short ones, and would flatter it.
            expected = done * self._count / self._ended if self._ended else self._most
            self._bar.total = max(round(min(expected, self._most)), done, 1)
            self._bar.update(tokens)

    def end(self, unused: int = 0) -> None:
        """An item has ended, with this much of its budget left."""
        self._ended, self._most = self._ended + 1, self._most - unused
        self._bar.set_postfix_str(f"{self._ended}/{self._count} {self._items}", refresh=False)
        self.advance(0)
