"""Asking a chat model to name each state from sample steps."""

from sophia_eval.engine.decode import decode
from sophia_eval.engine.load import Model, Tokenizer
from sophia_eval.engine.request import Request, Result
from sophia_eval.engine.runner import Runner
from sophia_eval.steps import opens_thinking

_ASK = "These steps come from reasoning traces:\n\n{steps}\n\nIn at most six words, name what they all do."


def name_states(model: Model, samples: list[list[str]]) -> list[str]:
    chat = Tokenizer(model.tokenizer.backend, {"enable_thinking": False}).chat
    prompts = [chat(_ASK.format(steps="\n".join(f"- {' '.join(step.split())}" for step in steps))) for steps in samples]
    names = [""] * len(samples)

    def keep(result: Result) -> None:
        names[result.request] = (result.generation.answer or "").strip()[:80]

    # A model that thinks regardless needs room to finish.
    requests = [
        Request(prompt, 4096 if opens_thinking(model.tokenizer.decode(prompt)) else 24, stop=("\n",))
        for prompt in prompts
    ]
    decode(Runner(model), requests, keep)
    return names
