"""A response that keeps its token counts and steps on its way through lm-eval's caches and between processes."""

from sophia_eval.reasoning.generation import Generation


class Response(str):
    generation: Generation
    others: dict[str, "Response"] | None = None  # by condition, where several were decoded together

    @classmethod
    def of(cls, text: str, generation: Generation) -> "Response":
        response = cls(text)
        response.generation = generation
        return response

    def under(self, condition: str) -> "Response":
        return self.others[condition] if self.others else self
