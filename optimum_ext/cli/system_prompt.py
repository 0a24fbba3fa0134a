"""--system_prompt_file and --prefix_file: a system prompt whose KV is pinned, and saved across restarts."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._files import check_writable, read_text
from .._progress import logger
from ..engine.text import tokenize_prefix
from ..errors import InputError

if TYPE_CHECKING:
    from ..api.model import NeuronModelForCausalLM


def add_system_prompt_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system_prompt_file", type=Path, metavar="FILE", help="A text file with the system prompt.")
    parser.add_argument(
        "--prefix_file",
        type=Path,
        metavar="FILE",
        help="Keeps the system prompt and its KV across restarts. It is written if absent, or if that prompt changed.",
    )


class SystemPrompt:
    """The system prompt that the flags name. Its files are checked at once, before the model is loaded."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._file: Path | None = arguments.prefix_file and arguments.prefix_file.expanduser()
        self.messages: list[Any] = []
        if (path := arguments.system_prompt_file) is not None:
            if not (text := read_text(path.expanduser(), "The system prompt").strip()):
                raise InputError(f"The system prompt {path} is empty.")
            self.messages = [{"role": "system", "content": text}]
        if self._file and not _has_content(self._file):
            if not self.messages:
                state = "is empty" if self._file.exists() else "doesn't exist"
                raise InputError(f"The prefix {self._file} {state}. Add --system_prompt_file to make it.")
            check_writable(self._file)

    @property
    def is_given(self) -> bool:
        return bool(self.messages or self._file)

    def pin(self, model: "NeuronModelForCausalLM") -> None:
        """Pin the system prompt's KV, from the prefix file if that is current, and otherwise computed and saved."""
        engine = model.engine
        if self._file is None:
            if self.messages and model.plan.config.capacity_factor is None:  # under one, every turn encodes it again
                engine.pin_prefix(engine.compute_prefix(self.messages))
            return
        saved = engine.prefix_files.read(self._file) if _has_content(self._file) else None
        if saved and not self.messages:
            if not saved.messages:
                raise InputError(f"{self._file} wasn't made from chat messages. Add --system_prompt_file to remake it.")
            self.messages = saved.messages
        if saved is None or saved.tokens != tokenize_prefix(self.messages, engine.tokenizer):
            logger.info("Writing %s%s.", self._file, " again, since the system prompt has changed" if saved else "")
            engine.prefix_files.write(saved := engine.compute_prefix(self.messages), self._file)
        counts = engine.pin_prefix(saved), len(saved.tokens), engine.core.limits.page_size
        logger.info("%d of the system prompt's %d tokens are pinned, in whole pages of %d.", *counts)


def _has_content(path: Path) -> bool:
    """Whether a file exists and isn't empty, as one from mktemp is."""
    return path.exists() and path.stat().st_size > 0
