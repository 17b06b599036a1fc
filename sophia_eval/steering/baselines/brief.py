"""`brief`: budget forcing with no write-up. It shows what a method saves merely by leaving that out."""

from pydantic import PositiveInt

from sophia_eval.method import Action, History, Method
from sophia_eval.steering.baselines.budget import Budget


class Brief(Budget):
    name = "brief"
    about = "It closes the thinking after a fixed number of tokens, and prompts for the answer with no write-up."
    paper = ""

    class Settings(Method.Settings):
        cap: PositiveInt | None = None

    @property
    def writes_up(self) -> bool:
        return False

    def act(self, history: History) -> Action:
        return Action(answer=True)
