"""An error as it travels between ranks: its class's name and its text."""

from .. import errors
from .channel import Header


def failure_of(error: BaseException, is_echo: bool = False) -> Header:
    """An echo only follows from another rank's failure."""
    ours = [kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__]
    kind, reason = (ours[0], str(error)) if ours else (errors.StepError, repr(error))
    return {"failed": kind.__name__, "reason": reason, "is_echo": is_echo}


def error_of(failure: Header, opening: str) -> errors.OptimumExtError:
    kinds = {name: own for name, own in vars(errors).items() if name.endswith("Error")}
    return kinds.get(failure["failed"], errors.StepError)(f"{opening}: {failure['reason']}")
