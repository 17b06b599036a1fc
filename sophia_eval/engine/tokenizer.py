"""Text to tokens and back, with the model's chat template and its thinking delimiters."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from sophia_eval.engine.template import Template, style_among
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.problems.benchmark import Benchmark, Prompt, Verbatim
from sophia_eval.reasoning.thinking import Delimiters, candidates, complete

_HOW = "think_start_token and think_end_token (--think-start-token and --think-end-token)"


class Tokenizer:
    """A transformers tokenizer, whose decoding keeps the delimiters that plain decoding strips.

    `start` and `end` are the delimiters as text or token ids, for a model whose own cannot be found.
    """

    def __init__(
        self,
        backend: Any,
        template_args: dict[str, Any] | None = None,
        start: str | int | None = None,
        end: str | int | None = None,
    ) -> None:
        if type(backend).__name__ == "MistralCommonBackend":
            raise SophiaError("mistral-common's tokenizer has no chat template: load it with mistral_format=False")
        self.backend = backend
        has_template = backend.chat_template or "chat_template" in (template_args or {})
        self.template = Template(backend, template_args or {}) if has_template else None
        self._given = self._text(start), self._text(end)
        self.add_bos: bool | None = None  # lm-eval's `add_bos_token`

    @cached_property
    def delimiters(self) -> Delimiters | None:
        """As given, else as the template shows them, else as the tokens do. None if nothing shows any thinking."""
        if all(text is not None for text in self._given):
            return complete(*self._given)
        found = (self.template and self.template.delimiters()) or style_among(set(self.backend.get_added_vocab()))
        if found and found.start == "[THINK]" and not self.template:
            raise SophiaError(
                "this Mistral model ships no chat template: `pip install mistral-common`, which makes one"
            )
        if any(self._given):
            return complete(*self._given, found)
        if not found and self.template and (sign := self.template.sign_of_thinking()):
            raise SophiaError(f"the model's chat template shows thinking ({sign}), but not where it ends: pass {_HOW}")
        return found

    def checked(self) -> "Tokenizer":
        """Refuse now, and not after the weights have loaded, a template or thinking that we cannot read."""
        _ = self.delimiters
        return self

    @cached_property
    def hidden(self) -> dict[int, str]:
        """Special tokens, which add no text."""
        shown = self.delimiters.start + self.delimiters.end if self.delimiters else ""
        added = self.backend.added_tokens_decoder.items()
        return {index: token.content for index, token in added if token.special and token.content not in shown}

    def decode(self, tokens: Sequence[int]) -> str:
        return self._spell([token for token in tokens if token not in self.hidden])

    def encode(self, text: str, special: bool = False) -> list[int]:
        return self.backend.encode(text, add_special_tokens=special, verbose=False)

    def rendered(self, prompt: Prompt, thinking: bool | None = True) -> str:
        """In the model's template, with its switch for thinking set so. A model without one gets the bare text."""
        if self.template and not isinstance(prompt, Verbatim):
            return self.template.prompt(prompt, thinking)
        return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)

    def chat(self, prompt: Prompt, thinking: bool | None = True) -> list[int]:
        """The tokens of a prompt. A task's get a beginning-of-text token where lm-eval would give them one."""
        text, bos = self.rendered(prompt, thinking), self.backend.bos_token
        if self.template and isinstance(prompt, str) and not isinstance(prompt, Verbatim):
            return self.encode(text)
        return self.encode(text, special=self.add_bos is not False and not (bos and text.startswith(bos)))

    def without_thinking(self, prompt: Prompt) -> list[int]:
        """By the template's own switch where it has one. Otherwise the response is begun with empty thinking."""
        tokens = self.chat(prompt, thinking=False)
        opened = self.opened_by(tokens)
        if not (style := opened or self.delimiters) or (not opened and tokens != self.chat(prompt, thinking=True)):
            return tokens
        return tokens + self.encode(f"{'' if opened else style.start}\n\n{style.end}\n\n")

    def prompt_hash(self, benchmark: Benchmark) -> str:
        """Names a benchmark's instruction inside this chat template."""
        return digest(self.chat(benchmark.empty_prompt, benchmark.thinking))

    def opened_by(self, prompt: Sequence[int]) -> Delimiters | None:
        """The thinking that a prompt leaves open, by its template or by a `gen_prefix`. The user's words open none."""
        text = self._spell(prompt)
        if self.template and self.template.turn_start:
            start = self._spell(self.encode(self.template.turn_start))
            text = "".join(text.rpartition(start)[1:])
        return next((style for style in candidates(self.delimiters) if style.left_open(text)), None)

    def spellings(self, word: str) -> tuple[int, ...]:
        """Every token that spells the word, in any case and with any edge punctuation."""
        return tuple(self._by_word.get(word.lower(), ()))

    @cached_property
    def _by_word(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for token, text in enumerate(self.backend.batch_decode([[token] for token in range(len(self.backend))])):
            found.setdefault((text.strip(" \n\t.,!-") or text).lower(), []).append(token)
        return found

    def _spell(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _text(self, delimiter: str | int | None) -> str | None:
        if delimiter is None or not str(delimiter).isdecimal():
            return None if delimiter is None else str(delimiter)
        if int(delimiter) >= len(self.backend):
            raise SophiaError(f"the model has no token {delimiter}: give {_HOW} as its text, or as a token's id")
        return self._spell([int(delimiter)])
