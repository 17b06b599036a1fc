"""A response that keeps its token counts and steps on its way through lm-eval's caches and between processes."""

from sophia_eval.reasoning.generation import Generation


class Response(str):
    generation: Generation

    @classmethod
    def of(cls, text: str, generation: Generation) -> "Response":
        response = cls(text)
        response.generation = generation
        return response
