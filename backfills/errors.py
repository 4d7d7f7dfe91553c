class PlainError(Exception):
    """A failure whose message names its cause, holds no secret, and may be shown to anyone."""


class NotAllowed(PlainError):
    """The person lacks the rights for it."""
