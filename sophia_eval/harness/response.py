"""A response that keeps its token counts and steps on its way through lm-eval's filters and between processes."""

from sophia_eval.reasoning.generation import Generation
from sophia_eval.store.runs import ReplayedStep


class Response(str):
    generation: Generation
    replayed: ReplayedStep | None  # for a hit-rate prefix at which the gate fired
    others: dict[str, "Response"] | None = None  # by condition, where several were decoded together

    @classmethod
    def of(cls, text: str, generation: Generation, replayed: ReplayedStep | None = None) -> "Response":
        response = cls(text)
        response.generation, response.replayed = generation, replayed
        return response

    def under(self, condition: str) -> "Response":
        return self.others[condition] if self.others else self
