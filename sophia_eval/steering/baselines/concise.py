"""`concise`: ask the model to be brief."""

from sophia_eval.method import Method


class Concise(Method):
    name = "concise"
    about = 'The words "Be concise." are added to the question.'
    paper = "Renze and Guven, 2024, The Benefits of a Concise Chain of Thought, arXiv:2401.05618"

    class Settings(Method.Settings):
        instruction: str = "Be concise."

    def prompt(self, text: str) -> str:
        return f"{text} {self.settings.instruction}"
