"""Compare a model's logits with those of its checkpoint in transformers."""

import argparse
import dataclasses
import json
import math
from typing import Any

from ..configs.loading import Bound, split_keywords
from ..configs.validated import PathText, Positive
from ..errors import ValidationError
from .flags import add_flags, add_model_flags, given, model_keywords

USAGE = "-m MODEL [flags]"


class Check(Bound):
    checkpoint: PathText | None = None
    """The checkpoint to compare with. By default the one that the artifact was made from."""
    max_length: Positive | None = None
    """The longest sequence to try, if sequence_length is more. By default 8200."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "the check", Check)
    add_model_flags(parser)


def as_json(report: Any) -> dict[str, Any]:
    """A validation report with null for NaN and the infinities, which JSON lacks."""
    values = dataclasses.asdict(report).items()
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in values}


def run(arguments: argparse.Namespace) -> None:
    check, keywords = Check(**given(arguments, Check)), model_keywords(arguments)

    from ..api.auto import CLASS_OF_TASK
    from ..api.loading_keywords import plan_from_keywords
    from ..artifact.source import names_artifact

    options = check.model_dump(exclude_none=True)
    if names_artifact(arguments.model, split_keywords(keywords)[0]):  # then these say where its source is
        options |= {name: keywords.pop(name) for name in ("weight_file", "base_model") if name in keywords}

    plan = plan_from_keywords(arguments.model, None, None, keywords)
    with CLASS_OF_TASK[plan.config.task](plan, checks_programs=False) as model:
        try:
            report = model.verify(**options)
        except ValidationError as error:
            if arguments.json and error.report is not None:
                print(json.dumps(as_json(error.report), indent=2))
            raise
    print(json.dumps(as_json(report), indent=2) if arguments.json else report)
