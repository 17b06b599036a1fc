"""How a model marks its thinking, and what is left of a response without it."""

from dataclasses import dataclass

from sophia_eval.errors import SophiaError


@dataclass(frozen=True)
class Delimiters:
    """The text that opens thinking, and the text that closes it. With no `start`, every response begins inside it."""

    start: str
    end: str

    def left_open(self, text: str) -> bool:
        return self.start in text.rpartition(self.end)[2] if self.start else self.end not in text


STYLES = (
    Delimiters("<think>", "</think>"),  # Qwen3, DeepSeek, SmolLM3, GLM, OLMo
    Delimiters("<|channel>", "<channel|>"),  # Gemma 4
    Delimiters("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),  # gpt-oss
    Delimiters("[THINK]", "[/THINK]"),  # Magistral
    Delimiters("<seed:think>", "</seed:think>"),
    Delimiters("◁think▷", "◁/think▷"),  # Kimi
    Delimiters("<thought>", "</thought>"),  # EXAONE
    Delimiters("<thinking>", "</thinking>"),
    Delimiters("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
)


def candidates(delimiters: Delimiters | None) -> tuple[Delimiters, ...]:
    """A model that gives no sign of thinking may still open it, in any style that we know."""
    return STYLES if delimiters is None else (delimiters,)


def complete(start: str | None, end: str | None, found: Delimiters | None = None) -> Delimiters:
    """The delimiters that a user gave. One that is left out comes from a known style, or from those `found`."""
    if start is None and end and found and found.end.endswith(end):  # the last token of a longer one, as for gpt-oss
        return found
    known = next((style for style in STYLES if start == style.start or end == style.end), found)
    end = known.end if end is None and known else end
    if not end or not end.strip() or end in (start or (known.start if known else "")):
        raise SophiaError("thinking needs an end that is not blank, nor a part of its start: pass think_end_token")
    return Delimiters((known.start if known else "") if start is None else start.strip(), end.strip())


def style_in(text: str) -> Delimiters | None:
    """The first known style of which the text shows either end."""
    return next((style for style in STYLES if style.start in text or style.end in text), None)


def answer_start(response: str, delimiters: Delimiters | None = None, opened: bool = False) -> int | None:
    """Where the text after the thinking starts, or None if thinking never ended. `opened`: the prompt opened it."""
    styles = candidates(delimiters)
    # A closer with nothing after it does not undo an answer that follows an earlier one.
    bodies = ((style, response.rstrip().removesuffix(style.end)) for style in styles)
    bodies = ((style, body if style.end in body else response) for style, body in bodies)
    ends = [body.rindex(style.end) + len(style.end) for style, body in bodies if style.end in body]
    answer = response[max(ends) :].lstrip() if ends else response
    unfinished = (opened and not ends) or any(style.start and style.start in answer for style in styles)
    return None if unfinished else len(response) - len(answer)


def final_text(response: str, delimiters: Delimiters | None = None, opened: bool = False) -> str | None:
    """What follows the thinking, or None if thinking never ended."""
    start = answer_start(response, delimiters, opened)
    return None if start is None else response[start:]
