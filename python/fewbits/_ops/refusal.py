"""Refusals that know which of a plan's keywords would mend them."""

from collections.abc import Mapping


class Refusal(ValueError):
    """A plan cannot do what it was asked to. `changes` are new values for its keywords."""

    def __init__(self, cause: str, **changes: object) -> None:
        super().__init__(cause)
        self.cause, self.changes = cause, changes

    def __str__(self) -> str:
        return f"{self.cause}; {keywords_text(self.changes)} works" if self.changes else self.cause


class TypeRefusal(Refusal, TypeError):
    """An operand's type is not the plan's."""


def keywords_text(keywords: Mapping[str, object]) -> str:
    """Returns the keywords as a user would write them."""
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items())
