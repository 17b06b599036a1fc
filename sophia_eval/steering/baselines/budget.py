"""`budget`: budget forcing, which closes the thinking at a fixed length."""

from pydantic import PositiveInt

from sophia_eval.method import Action, History, Method


class Budget(Method):
    name = "budget"
    about = "Budget forcing closes the thinking after a fixed number of tokens, and lets the model answer."
    paper = "Muennighoff et al., 2025, s1, arXiv:2501.19393"
    main_setting = "cap"
    every_token = True

    class Settings(Method.Settings):
        cap: PositiveInt | None = None  # by default, half of what the response may take
        cue: str = ""  # written after the closing delimiter. Its authors offer "Final Answer:"

    def fires(self, history: History, open: bool) -> bool:
        return history.tokens >= (self.settings.cap or history.limit // 2)

    def act(self, history: History) -> Action:
        return Action(close=True, force=self.settings.cue and f"\n{self.settings.cue}")
