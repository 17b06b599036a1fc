"""Where a response without a box states its answer. Each rule gives the text to read, or None."""

import re
from collections.abc import Callable

_TAIL = 4000  # characters searched
_CONTROL_TOKENS = re.compile(r"<[|｜][^<>\s]{1,30}[|｜]>|</s>|<eos>|<pad>|<end_of_turn>|<turn\|>|```\w*")
_END_OF_TURN = re.compile(r"<\|(?:im_end|im_start|eot_id|endoftext)\|>")
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_TAGGED = re.compile(
    r"<(?:final_)?answer>(.*?)</(?:final_)?answer>"
    r"|[\"'](?:final_answer|answer|result|choice)[\"']\s*:\s*(?:\"((?:[^\"\\]|\\.)*)\"|'([^']*)'|([^,}\n]+))",
    re.IGNORECASE | re.DOTALL,
)
_ANSWER_CUE = re.compile(
    r"^####(?=\s?(?:[-$]*[\d,./]+(?: [a-z]+)?|[A-J])\s*$)|^[#* ]*answer[* ]*$|^ans\b[.:]|答案[是为：:]"
    r"|(?<!wrong )(?<!incorrect )(?<!each )(?<!per )(?<!each correct )(?<!per correct )(?<!think the )(?<!find the )"
    r"\banswer\b(?: choice| here| to (?:this|the) (?:question|problem))?[*_ ]{0,4}"
    r"(?:is\b(?! worth)|:|=|- |(?:would|should|must|will|\w+s to)(?: \w+)? be\b)"
    r"|\bfinal answer\b(?![*_ ]{0,4}is\b)",
    re.IGNORECASE | re.MULTILINE,
)
_FILLED_BOX = re.compile(r"\\boxed\{(?!\s*\})")
_NEXT_QUESTION = re.compile(r"\n(?:Question|Q|Problem):")
_HEADING_END = re.compile(r"^ ?:?(?:[*_]{1,3}:?(?=\s))?[\s:]*")
_SENTENCE_END = re.compile(
    r"(?<!\bM[rs]\.)(?<!\bMrs\.)(?<!\bDr\.)(?<!^\d\.)(?<=[.!?])[*_]{0,2}\s+(?=[*_]{0,2}[A-Z])|\n", re.MULTILINE
)
_RETRACTION = re.compile(r"(?:wait|actually|oops|no,|but wait|i made a mistake|correction)", re.IGNORECASE)
_CHECK = re.compile(r"[\s*_#]*(?:let'?s |let me |to )?(?:double-)?(?:check|verif)", re.IGNORECASE)
_CONCLUSION = re.compile(r"[\s*_#]*(?:so|therefore|thus|hence|conclusion)\b", re.IGNORECASE)
_ASIDE = re.compile(
    r"[\s*_]*(?:\(.*\)[\s.*_]*$|\(?note\b|confidence\b|this assumes|let me know|if you (?:have|need|want))",
    re.IGNORECASE,
)

Has = Callable[[str], object]  # whether a text holds an answer of the kind that is wanted


def before_next_question(text: str) -> str:
    """Having answered, a model may ask itself another question. In a text with boxes, only a box is an answer."""
    answered = _FILLED_BOX.search(text) or _ANSWER_CUE.search(text)
    return text[: question.start()] if answered and (question := _NEXT_QUESTION.search(text, answered.end())) else text


def tail(text: str) -> str:
    """The end of a response, without padding. A formula takes one line."""
    text = _CONTROL_TOKENS.sub("", _END_OF_TURN.split(text)[0] or text).rstrip()
    return _DISPLAY.sub(lambda match: " ".join(match[0].split()), text[-_TAIL:])


def sentences(text: str) -> list[str]:
    return [each.strip() for each in _SENTENCE_END.split(text) if each.strip(" \t\r*_:#-")]


def tagged(text: str, has: Has) -> str | None:
    """In `<answer>` tags, or under such a key in JSON, which doubles backslashes."""
    found = [
        (tags or quoted.replace("\\\\", "\\") or "".join(rest)).strip() for tags, quoted, *rest in _TAGGED.findall(text)
    ]
    return found[-1] if found and has(found[-1]) else None


def announced(text: str, has: Has) -> str | None:
    """After the last words that announce the answer: the sentence, or the next if that only leads up to it."""
    for cue in reversed(list(_ANSWER_CUE.finditer(text))):
        following = sentences(_HEADING_END.sub("", text[cue.end() :]))
        if _taken_back(following, has) or (
            not cue[0].lower().endswith(("is", "be")) and _heads_working(following, has)
        ):
            return None
        for sentence in following[:2]:
            if has(sentence):
                return sentence
            if not sentence.rstrip("* ").endswith((":", "is")):
                break
    return None


def concluded(text: str, has: Has) -> str | None:
    """The last sentence that holds an answer, unless it is an aside or only checks the one before."""
    found: list[tuple[bool, int, str]] = []
    checking = False
    for sentence in sentences(text):
        checking = bool(_CHECK.match(sentence)) or (checking and not _CONCLUSION.match(sentence))
        if has(sentence):
            found.append((not (checking or _ASIDE.match(sentence)), len(found), sentence))
    return max(found)[-1] if found else None


RULES = (tagged, announced, concluded)


def statement(text: str, has: Has) -> str | None:
    return next((found for rule in RULES if (found := rule(text, has)) is not None), None)


def _taken_back(following: list[str], has: Has) -> bool:
    return any(
        _RETRACTION.match(sentence) and any(map(has, following[at:])) for at, sentence in enumerate(following) if at
    )


def _heads_working(following: list[str], has: Has) -> bool:
    """A heading such as "Answer:" may open a list or the whole working, and not its result."""
    later = [sentence for sentence in following[1:] if has(sentence) and not _ASIDE.match(sentence)]
    if not later or "**" in following[0].strip("*"):
        return False
    listed = re.match(r"[-*•] |\d\. ", following[0]) and not following[0].endswith("**")
    return bool(
        listed
        or (
            len(following[0].split()) > 4
            and (any("=" in each for each in later) or re.search(r"\b(?:left|total)\b", later[-1]))
        )
    )
