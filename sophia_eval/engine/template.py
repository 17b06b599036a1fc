"""A model's chat template: a prompt through it, and what it shows of the model's thinking."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2

from sophia_eval.errors import SophiaError, first_line
from sophia_eval.problems.benchmark import Prompt
from sophia_eval.reasoning.thinking import STYLES, Delimiters, style_in

_QUESTION, _THOUGHT, _ANSWER = "SophiaQuestion", "SophiaThought", "SophiaAnswer"
_TAG = r"[<\[◁][^\s<>\[\]◁▷]*[>\]▷]"
# Some templates print today's date, which would give other prompts and scores each day. A macro hides their clock.
_DAY = datetime(2025, 1, 1)
_FIXED_CLOCK = (
    "{%- macro strftime_now(format) -%}{{ format"
    + "".join(f" | replace('%{code}', '{_DAY:%{code}}')" for code in "aAbBdFHIjmMpSTyYzZ")
    + "".join(f" | replace('%{code}', '1')" for code in ("-d", "-m", "e"))
    + " }}{%- endmacro %}{{ '' }}"
)


@dataclass
class Template:
    backend: Any  # a transformers tokenizer that has one
    given: dict[str, Any] = field(default_factory=dict)  # the user's `chat_template_args`

    @cached_property
    def source(self) -> str:
        return self.backend.get_chat_template(self.given.get("chat_template"))

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """For `apply_chat_template`: the user's, with the date fixed."""
        return self.given | {"chat_template": _FIXED_CLOCK * ("strftime_now" in self.source) + self.source}

    def prompt(self, prompt: Prompt, thinking: bool | None = True) -> str:
        """With `enable_thinking` set so, unless the user has set it. A last message of the model's is left open."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [each | {"content": self._content(each["content"])} for each in messages]
        begun = messages[-1]["role"] == "assistant"
        return self._render(turns, add_generation_prompt=not begun, continue_final_message=begun, thinking=thinking)

    @cached_property
    def turn_start(self) -> str:
        """What stands between the user's words and the model's, short of any thinking."""
        tail = self.prompt(_QUESTION).rpartition(_QUESTION)[2]
        marks = [text for style in STYLES for text in (style.start, style.end)]
        return re.split("|".join(map(re.escape, marks)), tail)[0].strip()

    def delimiters(self) -> Delimiters | None:
        """A style that we know and that it spells, or else the text that it puts around a message's reasoning."""
        return style_in(self._literals) or self._around_reasoning()

    def sign_of_thinking(self) -> str | None:
        tags = [
            tag for tag in re.findall(_TAG, self._literals) if re.search("think|thought|reason", tag, re.IGNORECASE)
        ]
        turn = [{"role": "user", "content": self._content(_QUESTION)}]
        switched = len({self._render(turn, add_generation_prompt=True, enable_thinking=on) for on in (True, False)}) > 1
        return tags[0] if tags else "enable_thinking" if switched else None

    @cached_property
    def _literals(self) -> str:
        """The text that it can print, without its comments and code."""
        return "\n".join(text for _, kind, text in jinja2.Environment().lex(self.source) if kind in ("data", "string"))

    def _around_reasoning(self) -> Delimiters | None:
        reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        turns = [
            {"role": "user", "content": self._content(_QUESTION)},
            {"role": "assistant", "content": self._content(_ANSWER), **reasoning},
        ]
        try:
            found = re.search(f"{_QUESTION}(.*){_THOUGHT}(.*){_ANSWER}", self._render(turns), re.DOTALL)
        except SophiaError:  # it takes no such message
            return None
        if not found or not found[2].strip():
            return None
        start = found[1].strip().removeprefix(self.turn_start).strip()
        # Where the prompt itself opens the thinking, its last tag does so.
        return Delimiters(start or "".join(re.findall(_TAG, found[1])[-1:]), found[2].strip())

    def _content(self, text: str) -> Any:
        return text if self._takes_plain_text else [{"type": "text", "text": text}]

    @cached_property
    def _takes_plain_text(self) -> bool:
        """Templates of vision models take only a list of parts, and silently drop a string."""
        if _QUESTION in self._render([{"role": "user", "content": _QUESTION}]):
            return True
        if _QUESTION in self._render([{"role": "user", "content": [{"type": "text", "text": _QUESTION}]}]):
            return False
        raise SophiaError("the model's chat template leaves the user's message out: mend it, or use another model")

    def _render(self, turns: list[dict[str, Any]], thinking: bool | None = True, **options: Any) -> str:
        switch = {} if thinking is None else {"enable_thinking": thinking}
        try:
            return self.backend.apply_chat_template(turns, tokenize=False, **switch | self.arguments | options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise SophiaError(
                f"the model's chat template fails ({first_line(error)}): mend it, or use another model"
            ) from error


def style_among(tokens: set[str]) -> Delimiters | None:
    """The first known style whose tags are all tokens of their own."""
    return next((style for style in STYLES if set(re.findall(_TAG, style.start + style.end)) <= tokens), None)
