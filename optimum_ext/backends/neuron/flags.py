"""What neuronx-cc is told: the config's settings, merged with the user's NEURON_CC_FLAGS."""

import argparse
import os
import shlex
from dataclasses import dataclass
from typing import Any

from ...configs.resolved import ResolvedConfig
from ...configs.validated import require
from ...errors import ConfigError
from .programs import Program

_TILING = "--cc-pipeline-tiling-factor"

# What NxD Inference does for long contexts.
_LONG_CONTEXT, _TOO_LONG_TO_VECTORIZE = 32 * 1024, 128 * 1024
_LONG_XLA_FLAGS = (
    "--internal-disable-fma-on-ios",
    "--disable-mixed-precision-accumulation",
    "--hbm-scratchpad-page-size=1024",
)
_LONG_XLA_VARIABLES = {"NEURON_RT_DBG_SCRATCHPAD_ON_SINGLE_CORE": "1", "NEURON_SCRATCHPAD_PAGE_SIZE": "1024"}


@dataclass(frozen=True)
class CompilerFlags:
    target: str
    cores: int  # physical ones in a logical one
    optlevel: int | None
    tiling: int
    tensorizer: tuple[str, ...]  # the user's --tensorizer-options
    others: tuple[str, ...]
    is_long: bool  # the context is, which takes more flags
    route: str

    @classmethod
    def of(cls, config: ResolvedConfig, route: str) -> "CompilerFlags":
        """Merge the config with the user's flags, which overrule our defaults but may not contradict a setting."""
        settings: dict[str, Any] = dict(config)
        given, others = _read_environment()
        tensorizer = given.tensorizer_options.split()
        tilings = [option.partition("=")[2] for option in tensorizer if option.startswith(f"{_TILING}=")]
        has_tiling = "cc_pipeline_tiling_factor" in config.neuron_config.model_fields_set
        for name, value, is_fixed in (
            ("target", given.target and given.target.removesuffix("n"), True),
            ("logical_nc_config", given.lnc, True),
            ("optlevel", given.optlevel, settings["optlevel"] is not None),
            ("cc_pipeline_tiling_factor", tilings[-1] if tilings else None, has_tiling),
        ):
            require(
                not is_fixed or value is None or str(value) == str(settings[name]),
                f"NEURON_CC_FLAGS or NEURON_COMPILER_OPT_LEVEL asks for a {name} of {value}, but "
                f"{name}={settings[name]!r}. Take it out of the variable, or use {name}={value!r}.",
            )
        tuning = settings["cc_pipeline_tiling_factor"], tuple(tensorizer), tuple(others)
        is_long = config.sequence_length >= _LONG_CONTEXT
        return cls(config.target, config.logical_nc_config, config.optlevel or given.optlevel, *tuning, is_long, route)

    @property
    def runtime(self) -> dict[str, str]:
        """Defaults for the runtime's variables. Without its check for NaN, only the request that gave one fails."""
        variables = {"NEURON_RT_NUMERICAL_ERRORS_VERBOSITY": "none"}
        if self.is_long:
            variables |= {"NEURON_RT_EXEC_TIMEOUT": "600"} | (_LONG_XLA_VARIABLES if self.route == "xla" else {})
        return variables

    @property
    def platform(self) -> dict[str, str]:
        """The variables that tell the SDK what it would otherwise ask a device for."""
        return {"NEURON_PLATFORM_TARGET_OVERRIDE": self.target, "NEURON_LOGICAL_NC_CONFIG": str(self.cores)}

    def level(self, program: Program) -> str:
        """A program's -O flag. The defaults are AWS's: a prompt's graphs are large, and a token's run most often."""
        return f"-O{self.optlevel or (2 if program.generates else 1)}"

    def tuning(self, program: Program) -> str:
        """The flags that neither route adds by itself."""
        tiling = 1 if program.generates else self.tiling
        defaults = ["--enable-ccop-compute-overlap", f"{_TILING}={tiling}", "--vectorize-strided-dma"]
        if self.cores == 2 and not program.generates and program.positions >= _TOO_LONG_TO_VECTORIZE:
            defaults.pop()
        options = {option.partition("=")[0]: option for option in (*defaults, *self.tensorizer)}
        return " ".join(map(_quoted, (f"--tensorizer-options={' '.join(options.values())}", *self.others)))

    def command_line(self, program: Program) -> str:
        """All of a program's flags on the xla route."""
        defaults = "--auto-cast=none", "--model-type=transformer", *(_LONG_XLA_FLAGS if self.is_long else ())
        named = {flag.partition("=")[0] for flag in self.others}
        plain = [flag for flag in defaults if flag.split("=")[0] not in named]
        return " ".join(
            (*plain, f"--target {self.target} --lnc={self.cores}", self.level(program), self.tuning(program))
        )


def _read_environment() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--target")
    parser.add_argument("--lnc", "--logical-nc-config", type=int)
    parser.add_argument("--optlevel", "-O", type=int, choices=(1, 2, 3))
    parser.add_argument("--tensorizer-options", default="")
    # These two are for the cache of torch-xla's plug-in, which neither route goes through. The compiler has neither.
    parser.add_argument("--cache_dir")
    parser.add_argument("--retry_failed_compilation", action="store_true")
    text = " ".join(os.environ.get(name, "") for name in ("NEURON_COMPILER_OPT_LEVEL", "NEURON_CC_FLAGS"))
    try:
        return parser.parse_known_args(shlex.split(text))
    except (ValueError, argparse.ArgumentError) as cause:
        raise ConfigError(f"NEURON_CC_FLAGS can't be read ({cause}): {text.strip()!r}.") from cause


def _quoted(flag: str) -> str:
    name, equals, value = flag.partition("=")
    return f"{name}={shlex.quote(value)}" if equals and name.startswith("-") else shlex.quote(flag)
