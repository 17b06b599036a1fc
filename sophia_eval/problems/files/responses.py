"""The responses in a row of a log, with their reasoning and whether they were cut off."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from sophia_eval.problems.files.columns import Columns, as_list, named
from sophia_eval.problems.files.row import Row
from sophia_eval.reasoning.thinking import Delimiters

logger = logging.getLogger(__name__)

_CHOICES = ("choices", "response.choices", "response.body.choices", "output.choices")
# A later tier counts only where no earlier one is filled.
_RESPONSE = (
    (
        *("response", "responses", "full_response", "raw_response", "raw_output", "model_answer", "model_response"),
        *("model_output", "completion", "generation", "generated_text", "output", "resps"),
    ),
    tuple(f"{choices}[?message || finish_reason].[message.content || text]" for choices in _CHOICES),
    ("response.content", "message.content", "outputs[*].text", "content"),
    ("messages", "conversations"),
)
_ANSWERERS = ("assistant", "gpt", "model")
_REASONING = ("reasoning_content", "reasoning", "thinking", "thought", "reasoning_details")
_ENDING = ("finish_reason", "stop_reason", "done_reason", "incomplete_details")
_CUT_OFF = re.compile(r"\b(?:length|max_?(?:output_?|new_?)?tokens|model_length|max_length)\b", re.IGNORECASE)
_YES = ("1", "1.0", "true", "yes", "y", "x")


def row_responses(row: Row, columns: Columns, style: Delimiters) -> Iterator[tuple[str, bool]]:
    """Each response with its reasoning before it, and whether the row says that it was cut off."""
    texts = _texts(row, columns.response)
    if not any(texts) and row.value("error"):
        logger.warning("%s is left out: it holds an error, and no response", row.place)
        return
    if len(texts) == 1 and not columns.response and isinstance(ours := row.value("doc.sophia"), dict):
        yield row.text("doc.sophia.text"), ours["ending"] == "budget"  # another's task is given the answer alone
        return
    endings = _for_each(row, "finish reason", row.shallowest(_ENDING), len(texts))
    flags = _for_each(row, "truncated", row.shallowest(("truncated", "is_truncated", "cut_off")), len(texts))
    for text, thought, ending, flag in zip(texts, _thoughts(row, columns, len(texts)), endings, flags, strict=True):
        if thought and thought not in text:
            thought = thought.removeprefix(style.start).removesuffix(style.end)
            text = style.start + thought + (style.end + text if text.strip() else "")
        yield text, bool(_CUT_OFF.search(str(ending))) or str(flag).strip().casefold() in _YES


def row_tokens(row: Row, given: str | None, count: int) -> list[int | None]:
    """For each response, the number of its tokens. None if the file has no such column."""
    if not (column := named(row, "tokens", given, ["tokens"], ["doc.sophia.tokens"])):
        if given or row.has("tokens"):
            raise row.missing("tokens", [given or "tokens"])
        return [None] * count
    cells = [re.sub(r"(?<=\d)[,. ](?=\d{3}(?!\d))", "", each.strip()) for each in row.texts(column)]
    if len(cells) != count or not all(each.isdecimal() and int(each) for each in cells):
        raise row.fault(column, "is not one count of tokens for each response: name another with --tokens-column")
    return list(map(int, cells))


def _texts(row: Row, given: str | None) -> list[str]:
    column = named(row, "response", given, *_RESPONSE, speakers=_ANSWERERS)
    if column is None:  # a model may answer nothing, and that is a wrong answer
        names = [given] if given else [*_RESPONSE[0], *_CHOICES[:1]]
        if objects := [name for name in names if isinstance(row.value(name), dict) and not row.shallowest(_ENDING)]:
            raise row.fault(objects[0], "holds an object: name the text in it with --response-column")
        if not any(map(row.has, names)):
            raise row.missing("response", names)
        return [""]
    value = row.value(column)
    if column in _RESPONSE[1]:  # one for each choice, even if it is empty
        return [Row(row.place, {column: choice}).text(column) for [choice] in value]
    if column == "responses":
        return Row(row.place, {column: as_list(value)}).texts(column)
    texts = row.texts(column, _ANSWERERS)
    if column in _RESPONSE[-1] and len(texts) > 1:
        raise row.fault(column, "has several turns of the model: name one with --response-column")
    if column == "resps" and texts[1:2] in (["True"], ["False"]):
        raise row.fault(column, "holds log-likelihoods: import the log of a generative task")
    return texts


def _thoughts(row: Row, columns: Columns, count: int) -> list[str]:
    if columns.reasoning is not None:
        found = [row.value(column)] if (column := named(row, "reasoning", columns.reasoning)) else []
    elif isinstance(row.value("reasoning"), str) and row.filled(["reasoning"]) and row.filled(["answer", "solution"]):
        raise row.fault(
            "reasoning",
            "this could be the model's thinking or a reference solution: "
            "pass --reasoning-column reasoning for the first, or --reasoning-column '' for the second",
        )
    else:  # those names also stand for settings, such as `thinking: true`
        names = [name for name in _REASONING if name != columns.response]
        found = [each for each in row.shallowest(names) if isinstance(each, str | list)]
    return [
        "\n".join(Row(row.place, {"reasoning": each}).texts("reasoning")).strip()
        for each in _for_each(row, "reasoning", found, count)
    ]


def _for_each(row: Row, what: str, found: list[Any], count: int) -> list[Any]:
    """One value for each of a row's responses."""
    if count > 1 and len(found) == 1 and isinstance(found[0], list):
        found = found[0]
    if count == 1 or len(found) < 2:
        return (found[:1] or [None]) * count
    if len(found) != count:
        raise row.fault(what, f"there are {len(found)} of these for {count} responses: give each response a row")
    return found
