"""Stop strings, which fire in the answer and never in thinking."""

from dataclasses import dataclass, replace

from sophia_eval.reasoning.steps import Segmenter


@dataclass(frozen=True)
class Stops:
    strings: tuple[str, ...]
    thinker: bool = False  # the model is known to think, so even white space may lead to its opening delimiter
    seen: str = ""  # the end of the text in which one may fire
    waiting: bool = False
    at: int | None = None  # where the text is to be cut
    # After thinking that was closed by force, a model may think on. If it writes this closer, its answer starts anew.
    closer: str = ""

    @property
    def fired(self) -> bool:
        return self.at is not None and not self.closer

    def back_to(self, text: str, segmenter: Segmenter) -> "Stops":
        """The reasoning has been cut back to this text."""
        return replace(self, seen="" if segmenter.thinking else text)

    def after(self, chunk: str, segmenter: Segmenter, last: bool = False) -> "Stops":
        """Take the text that the segmenter has just read. With `last`, no more will come."""
        if not self.strings:
            return self
        if self.closer and self.closer in (recent := self.seen[-len(self.closer) :] + chunk):
            return Stops(self.strings).after(recent.rpartition(self.closer)[2], segmenter)
        if segmenter.thinking:
            if segmenter.answer_start is None:
                return replace(self, seen="") if self.seen else self
            chunk = chunk[max(len(chunk) - (segmenter.position - segmenter.answer_start), 0) :]
            chunk = chunk if self.seen else chunk.lstrip()  # not on the white space that follows the thinking
        seen = (self.seen if self.waiting else self.seen[-max(map(len, (*self.strings, self.closer))) :]) + chunk
        waiting = not last and (self.thinker or bool(seen.strip())) and segmenter.may_open
        found = [] if waiting else [seen.index(stop) for stop in self.strings if stop in seen]
        at = segmenter.position - len(seen) + min(found) if found else None
        return replace(self, seen=seen, waiting=waiting, at=at if self.at is None else self.at)
