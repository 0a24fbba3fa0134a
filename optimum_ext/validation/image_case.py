"""A check's case with an image. The checkpoint's tower runs once, and both sides are given its features."""

from dataclasses import replace

import torch

from ..errors import ValidationError
from ..plan.plan import Plan
from ..runner.assets import read_model_config
from ..runner.image_formats import IMAGE_FORMATS
from ..runner.tower import Tower, features_of, read_tower
from .reference import Case, Probe, ProbeImage

_TEXT, _STEPS = 5, 3  # tokens on each side of the image, and after the prompt


def with_image_case(probe: Probe, checkpoint: Plan, plan: Plan) -> Probe:
    """Add the case, if the plan has room for it, and hold the plan's tower to the checkpoint's."""
    vision, config = plan.decoder.vision, read_model_config(checkpoint.source)
    assert vision is not None
    if plan.source is not checkpoint.source:
        ours, theirs = read_tower(plan.source), read_tower(checkpoint.source)
        for name in sorted(ours.keys() | theirs.keys()):
            if name not in ours or name not in theirs or not torch.equal(ours[name], theirs[name]):
                raise ValidationError(f"The vision tower differs from that of {checkpoint.source.label}, in {name}.")
    image_format = IMAGE_FORMATS[config.model_type](config)
    (tile,) = image_format.tiles(image_format.example())
    output = Tower(checkpoint.source, torch.float32, torch.device("cpu")).run(tile.inputs)
    features, text = features_of(output), [token for token in probe.sequences[1] if token != vision.token]
    opening = [config.vision_start_token_id] if vision.has_grid else []  # transformers 4 finds a grid by it
    before = [token for token in (*text[:_TEXT], *opening) if token < plan.vocabulary]
    tokens = [*before, *[vision.token] * features.shape[1], *text[_TEXT : 2 * _TEXT + _STEPS]]
    if vision.token >= plan.vocabulary or len(tokens) > min(plan.longest_check, plan.config.chunk_size):
        return probe
    sequence, span = len(probe.sequences), range(len(before), len(before) + features.shape[1])
    steps = min(_STEPS, len(tokens) - span.stop)
    return replace(
        probe,
        sequences=[*probe.sequences, tokens],
        cases=[*probe.cases[:1], Case(sequence, len(tokens) - steps, steps), *probe.cases[1:]],
        images={sequence: ProbeImage(span, tile, output, features)},
    )
