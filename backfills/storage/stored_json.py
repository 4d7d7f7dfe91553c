"""The base of typed models for JSON that is kept in a row."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class StoredJson(BaseModel):
    """A typed view of a stored JSON object, which an older or a newer release may have written.

    Give every field a default, which stands in for a missing key. Unknown keys are kept and written back.
    Only keys that were read or assigned are written, so assign a new list rather than append to a default one.
    """

    model_config = ConfigDict(extra="allow", validate_by_name=True, serialize_by_alias=True)

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        """Reads the value of a JSON field. A null counts as an empty object."""
        return cls.model_validate(stored or {})

    def to_stored(self) -> dict[str, Any]:
        """Returns the value for a JSON field."""
        return self.model_dump(mode="json", exclude_unset=True)
