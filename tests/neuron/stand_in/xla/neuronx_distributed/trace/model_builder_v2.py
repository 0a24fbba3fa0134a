import os

from stand_in_compiler import compile_with


def compile_layout_transformer(skipped, compiler_workdir, logical_nc_config=1):
    """Its flags have no --target, so the SDK takes that from the environment."""
    flags = f"--target {os.environ['NEURON_PLATFORM_TARGET_OVERRIDE']} --lnc={logical_nc_config}"
    return compile_with(flags, compiler_workdir, skipped=len(skipped))
