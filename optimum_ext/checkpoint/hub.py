"""Calling the Hub's client: its progress bars, and its errors in our words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import HfApi
from huggingface_hub import errors as hub_errors
from huggingface_hub import utils as hub_settings

from ..errors import DestinationError, InputError, OptimumExtError


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """For small files. The Hub's client would draw bars even when all of them are already here."""
    was_on = not hub_settings.are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    if was_on:
        hub_settings.disable_progress_bars()
    try:
        yield
    finally:
        if was_on:
            hub_settings.enable_progress_bars()


def check_repo_id(repo_id: str) -> str:
    try:
        hub_settings.validate_repo_id(repo_id)
    except hub_errors.HFValidationError:
        raise InputError(f"{repo_id!r} is not a Hub id, which has the form owner/name.") from None
    return repo_id


def status_of(cause: Exception) -> int | None:
    return getattr(getattr(cause, "response", None), "status_code", None)


def explain(cause: Exception) -> str:
    if isinstance(cause, hub_errors.HFValidationError):
        return "it is not a Hub id, which has the form owner/name"
    if status_of(cause) in (401, 403) or isinstance(cause, hub_errors.RepositoryNotFoundError):
        return "the Hub has no such repository, or this token may not do that. Log in, or pass a token"
    lines = str(cause).strip().splitlines() or [type(cause).__name__]
    return " ".join(filter(None, (lines[0], getattr(cause, "server_message", None)))).rstrip(".")


@contextmanager
def pushing(repo_id: str) -> Iterator[None]:
    try:
        yield
    except OptimumExtError:
        raise
    except Exception as cause:  # the Hub's HTTP client, and so its errors, differ between versions
        raise DestinationError(f"Can't push to {repo_id}: {explain(cause)}.") from cause


def create_if_absent(api: HfApi, repo_id: str, private: bool | None) -> str:
    """Returns its whole name."""
    with pushing(check_repo_id(repo_id)):
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if private and api.model_info(repo_id).private is False:
            raise DestinationError(f"{repo_id} exists and is public, but a private one was asked for. Name another.")
    return repo_id
