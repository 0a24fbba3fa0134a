"""Installs the peers, then measures optimum-ext, them and this machine's limits, and prints a table."""

import argparse
from pathlib import Path

from benchmarks.formats import BF16, FORMATS, LIMITS, OURS
from benchmarks.method import add_rounds_option
from benchmarks.models import MODELS, add_model_option
from benchmarks.peers import add_cache_option
from benchmarks.report import as_json, as_markdown, record_ratios
from benchmarks.revisions import export_revision


def parse_arguments() -> argparse.Namespace:
    names = [LIMITS, OURS, *BF16.peers]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add_model_option(parser)
    parser.add_argument("--format", choices=FORMATS, default=BF16.name, help="of the weights (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help="measure only these of: %(choices)s")
    parser.add_argument("--against", metavar="REVISION", help=f"also measure {OURS} as of this git revision")
    builds = parser.add_mutually_exclusive_group()
    builds.add_argument("--avx2", action="store_true", help="hold every engine, and the limits, to AVX2")
    builds.add_argument("--every-build", action="store_true", help=f"measure each build of {OURS} that this CPU runs")
    parser.add_argument("--no-kl", action="store_true", help="measure speed alone, which is quicker")
    parser.add_argument("--json", action="store_true", help="print one JSON value instead of the table")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw a chart, as .svg or .png")
    add_rounds_option(parser)
    add_cache_option(parser)
    arguments = parser.parse_args()
    model = MODELS[arguments.model]
    if arguments.format not in model.targets:
        parser.error(f"{model.name} is not measured in {arguments.format}. Choose from {', '.join(model.targets)}.")
    offered = [LIMITS, *FORMATS[arguments.format].settings(model)]
    arguments.only = arguments.only or offered
    if others := [name for name in arguments.only if name not in offered]:
        parser.error(
            f"{model.name} in {arguments.format} is not measured with {', '.join(others)}. "
            f"Choose from {', '.join(offered)}."
        )
    if arguments.against and OURS not in arguments.only:
        parser.error(f"--against compares two revisions of {OURS}, which --only leaves out. Add it there.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    against = export_revision(arguments.against, arguments.cache_dir) if arguments.against else None
    # Late, so that --help doesn't wait for torch.
    from benchmarks.chart import plot
    from benchmarks.suite import run_suite

    model, weight_format = MODELS[arguments.model], FORMATS[arguments.format]
    results = run_suite(
        model,
        weight_format,
        arguments.only,
        arguments.cache_dir,
        arguments.rounds,
        with_kl=not arguments.no_kl,
        against=against,
        avx2=arguments.avx2,
        every_build=arguments.every_build,
    )
    print(as_json(results) if arguments.json else as_markdown(results))
    record_ratios(results, arguments.avx2)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
