"""What both routes' stand-ins share: neuronx-cc's command line, and a record of what was compiled."""

import argparse
import json
import os
import shlex


def device():
    """The chip that the test has plugged in, if any."""
    return os.environ.get("STAND_IN_DEVICE")


def record(**event):
    with open(os.environ["STAND_IN_RECORD"], "a") as file:
        print(json.dumps(event), file=file)


def compile_with(command_line, workdir, **details):
    """The options are those of the compiler's reference in aws-neuron-sdk 81ce03ae, and of NxD Inference 4bcdc54."""
    parser = argparse.ArgumentParser(allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--target", choices=["inf2", "trn1", "trn1n", "trn2", "trn3"], required=True)
    parser.add_argument("--lnc", "--logical-nc-config", type=int, choices=[1, 2])
    parser.add_argument("--optlevel", "-O", type=int, choices=[1, 2, 3])
    parser.add_argument("--model-type", choices=["generic", "transformer", "unet-inference"])
    parser.add_argument("--auto-cast", choices=["none", "matmult", "all"])
    parser.add_argument("--tensorizer-options", type=str.split)
    parser.add_argument("--enable-saturate-infinity", action="store_true")
    parser.add_argument("--internal-disable-fma-on-ios", action="store_true")
    parser.add_argument("--disable-mixed-precision-accumulation", action="store_true")
    parser.add_argument("--hbm-scratchpad-page-size", type=int)
    options, unknown = parser.parse_known_args(shlex.split(command_line))
    os.makedirs(workdir, exist_ok=True)
    with open(os.path.join(workdir, "log-neuron-cc.txt"), "a") as log:
        print(command_line, file=log)
    if unknown:
        raise RuntimeError(f"neuronx-cc: unrecognized arguments: {' '.join(unknown)}")
    if options.lnc == 2 and options.target not in ("trn2", "trn3"):
        raise RuntimeError("[NCC_EARG001] Unsupported Logical Neuron Core (LNC) configuration")
    record(event="compile", **vars(options), **details)
    return options
