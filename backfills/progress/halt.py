"""Why an ordered backfill has stopped."""

from typing import NamedTuple, Self


class Halt(NamedTuple):
    """The two parts of `Backfill.halt_reason`, which the API gives as one text with the summary on its first line."""

    summary: str
    """One line, without a full stop."""
    detail: str = ""

    @classmethod
    def from_stored(cls, halt_reason: str) -> Self:
        summary, _, detail = halt_reason.partition("\n")
        return cls(summary=summary, detail=detail)

    def to_stored(self) -> str:
        return f"{self.summary}\n{self.detail}"
