"""`atol`: a user's own bound on a check."""

from typing import Annotated, Any

from pydantic import Field

from .validated import Number, Validated, require


class Bound(Validated):
    atol: Annotated[Number, Field(ge=0)] | None = None
    """The largest error in a logit that passes, in place of the tolerances that follow from the dtype."""

    @classmethod
    def of(cls, atol: Any, disable_validation: bool = False) -> float | None:
        require(atol is None or not disable_validation, "atol is for the check, but disable_validation skips that.")
        return cls(atol=atol).atol
