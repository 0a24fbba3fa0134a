"""Measure static scales for an int8 KV cache on a text, and write them to a folder for kv_scale_dir."""

import argparse
import json
import warnings
from pathlib import Path

from .._files import check_replaceable, read_text, replace_file
from ..configs.validated import Positive, Validated, require
from ..errors import DestinationError, InputError
from .flags import add_flags, add_model_flags, given, model_keywords

USAGE = "-m MODEL --input_file FILE [flags] OUTPUT"
_FEW_TOKENS = 256
_MAX_CHUNK_TOKENS = 1024
_MAX_CHARACTERS_PER_TOKEN = 64  # so that a huge file isn't tokenized whole


class Calibration(Validated):
    max_tokens: Positive = 16384
    """How much of the text to use. By default 16384."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="The folder for the scales.")
    parser.add_argument(
        "--input_file", type=Path, required=True, metavar="FILE", help="Text like what the model will see."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace the scales that calibrate wrote in OUTPUT.")
    add_flags(parser, "calibration", Calibration)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    max_tokens, keywords = Calibration(**given(arguments, Calibration)).max_tokens, model_keywords(arguments)
    require("kv_scale_dir" not in arguments, "calibrate makes KV scales, and takes no kv_scale_dir. Name it as OUTPUT.")
    if not (text := read_text(arguments.input_file.expanduser(), "The input file").strip()):
        raise InputError(f"The input file {arguments.input_file} is empty.")

    from ..api.model import NeuronModelForCausalLM
    from ..artifact.kv_scales import dump_kv_scales, is_kv_scales_file
    from ..artifact.manifest import KV_SCALES_NAME, MANIFEST_NAME
    from ..export.calibration_text import cut_into_pieces, prompt_opening
    from ..runner.calibration import calibrate

    path = arguments.output.expanduser() / KV_SCALES_NAME
    check_replaceable(path, "a file of scales that calibrate wrote", is_kv_scales_file)
    if path.with_name(MANIFEST_NAME).exists():
        raise DestinationError(f"{arguments.output} is an artifact. Write the scales to a folder of their own.")
    if path.exists() and not arguments.overwrite:
        raise DestinationError(f"{path} exists. Add --overwrite to replace it.")

    keywords |= {"kv_cache_dtype": None, "kv_scale_dir": None}  # so the KV is measured unquantized
    with NeuronModelForCausalLM.from_pretrained(arguments.model, **keywords) as model:
        if (tokenizer := model.tokenizer) is None:
            raise InputError(f"{arguments.model} has no tokenizer to read the text with. Name one with --tokenizer.")
        text = text[: max_tokens * _MAX_CHARACTERS_PER_TOKEN]
        if not (ids := tokenizer(text, add_special_tokens=False, verbose=False).input_ids[:max_tokens]):
            raise InputError(f"The input file {arguments.input_file} holds no tokens.")
        if len(ids) < _FEW_TOKENS:
            message = f"Scales from only {len(ids)} tokens may clip other text. Use {_FEW_TOKENS} or more."
            warnings.warn(message, stacklevel=1)
        config = model.plan.config
        longest = min(_MAX_CHUNK_TOKENS, config.max_context_length, max(config.sequence_length - 1, 1))
        chunks = cut_into_pieces(ids, prompt_opening(tokenizer), longest)
        replace_file(path, dump_kv_scales(calibrate(model.engine.core, model.plan.decoder, chunks)))
    if arguments.json:
        print(json.dumps({"output": str(arguments.output), "tokens": len(ids)}, indent=2))
    else:
        print(f"Wrote {path} from {len(ids):,} tokens. Use its folder as kv_scale_dir, with kv_cache_dtype int8.")
