"""What a sceptic would try instead of steering."""

from dataclasses import replace

from sophia_eval.engine.load import Model
from sophia_eval.engine.request import Request, Result
from sophia_eval.engine.sampling import Sampling
from sophia_eval.presets import preset
from sophia_eval.records import Generation, Step
from sophia_eval.steps import DELIMITERS, THINKING_MARKERS

REPETITION_PENALTY = 1.1
_CUE = "\n\nThe final answer is \\boxed{"
_ANSWER_TOKENS = 32


def recommended_sampling(model: Model, seed: int) -> Sampling:
    """The generation config's settings, else the model card's where a preset has them, else transformers' defaults."""
    config = model.network.generation_config
    settings = {
        name: value
        for name in ("temperature", "top_k", "top_p", "min_p")
        if (value := getattr(config, name)) is not None
    }
    return Sampling(**{"temperature": 1.0, "top_k": 50, **preset(model.name).sampling, **settings}, seed=seed)


def reflection_tokens(model: Model) -> tuple[int, ...]:
    """NoWait: every token that spells a one-word thinking marker, in any case and with any edge punctuation."""
    words = {marker.lower() for marker in THINKING_MARKERS}
    backend = model.tokenizer.backend
    texts = backend.batch_decode([[token] for token in range(len(backend))])
    return tuple(token for token, text in enumerate(texts) if text.strip(" \n\t.,!-").lower() in words)


class Cut:
    """Drops what follows the piece at which the gate fired, and prompts for the final answer."""

    def __init__(self, model: Model, request: Request, stopped: Result) -> None:
        made, tokenizer = stopped.generation, model.tokenizer
        kept = stopped.token_ids[: stopped.pieces[-2].end]
        opened = tokenizer.decode(request.prompt[-16:] + kept[:16])
        closer = next((close for open, close in DELIMITERS.items() if open in opened), "") if made.thinking else ""
        cue = tokenizer.encode(closer + _CUE)
        self._stopped = stopped
        self._kept = tokenizer.decode(kept)
        self._cue = closer + _CUE
        self._spent = made.tokens + len(cue)  # the dropped tokens and the cue count too
        room = min(request.max_tokens, model.context - len(request.prompt)) - self._spent
        self.request = (
            Request(request.prompt + kept + cue, min(_ANSWER_TOKENS, room), stop=("\n",)) if room > 0 else None
        )

    def join(self, answer: Generation | None) -> Result:
        made = self._stopped.generation
        if answer is None:
            return replace(self._stopped, generation=replace(made, ending="budget"))
        end, text = len(self._kept), self._kept + self._cue + answer.text
        steps = [replace(step, end=min(step.end, end)) for step in made.steps if step.start < end]
        if not made.thinking or not steps:
            steps.append(Step(end, len(text), answer.tokens, fired=True))
        ending = "stop" if answer.truncated and "}" in answer.text else answer.ending  # answered, then went on
        joined = replace(made, text=text, tokens=self._spent + answer.tokens, ending=ending, steps=tuple(steps))
        return replace(self._stopped, generation=joined)
