"""Every error that the package raises on purpose. The command line exits with the class's `exit_code`."""

from typing import Any


class OptimumExtError(Exception):
    exit_code = 1


class InputError(OptimumExtError, ValueError):
    """A prompt, an argument or an input file can't be used."""

    exit_code = 2


class ConfigError(InputError):
    """A setting is unknown, or has a bad value."""


class IncompatibleConfigError(ConfigError):
    """Settings contradict each other, the model or the target."""


class UnsupportedSettingError(IncompatibleConfigError):
    """A setting is valid, but this version can't honour it."""


class DestinationError(OptimumExtError, OSError):
    """A result can't be written where it was asked for."""

    exit_code = 2


class CheckpointError(OptimumExtError, OSError):
    """A checkpoint is missing, incomplete or inconsistent."""

    exit_code = 3


class UnsupportedArchitectureError(CheckpointError):
    """A checkpoint's architecture, or one of its options, isn't implemented."""


class ArtifactError(OptimumExtError, OSError):
    """An artifact is damaged, or comes from a newer format."""

    exit_code = 4


class DeviceError(OptimumExtError, RuntimeError):
    """A device is absent, or the model doesn't fit in its memory."""

    exit_code = 5


class DiskFullError(OptimumExtError, OSError):
    """The model doesn't fit on the disk."""

    exit_code = 5


class CompilationError(OptimumExtError, RuntimeError):
    """The kernels or a graph could not be compiled."""

    exit_code = 6


class StepError(OptimumExtError, RuntimeError):
    """A step of the model failed."""

    exit_code = 7


class ValidationError(OptimumExtError, RuntimeError):
    """The model's logits differ from the reference's by more than its dtype explains."""

    exit_code = 8

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report
