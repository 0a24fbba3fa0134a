"""A PEFT adapter's folder, and the choice of how to merge it."""

import weakref
from collections.abc import Mapping
from typing import Any

from ..._files import parse_json
from ...errors import CheckpointError
from ..location import Location
from ..names import ADAPTER_CONFIG_NAME, ADAPTER_FILES
from ..tensors import TensorFiles, Tensors
from .changes import read_changes
from .lora import MergedLora
from .merged import MergedTensors
from .model_config import bias_switches, changes_to_ends, replicated_layers
from .options import reason_for_peft, refuse_unmergeable
from .with_peft import MergedByPeft


class Adapter:
    """LoRA is merged here, a tensor at a time. Any other kind of adapter is merged by PEFT."""

    def __init__(self, location: Location) -> None:
        self.label = location.label
        subject = f"{ADAPTER_CONFIG_NAME} of {self.label}"
        self.options = parse_json((location.folder / ADAPTER_CONFIG_NAME).read_bytes(), subject, CheckpointError)
        refuse_unmergeable(self.options, subject)
        self._reason_for_peft = reason_for_peft(self.options, subject)
        if (path := location.fetch_first(ADAPTER_FILES)) is None:
            raise CheckpointError(f"The adapter {self.label} has neither {' nor '.join(ADAPTER_FILES)}.")
        self._folder, self._files = location.folder, TensorFiles([path], self.label, CheckpointError)
        self._changes = [] if self._reason_for_peft else read_changes(self._files, self.options)
        self._merged: weakref.ref[MergedByPeft] | None = None  # a whole model, so it lasts only while it is in use

    def config_changes(self, base_config: Mapping[str, Any]) -> dict[str, Any]:
        """What the merged model's config.json has in place of its base's."""
        changes = changes_to_ends(self._files.headers) | dict.fromkeys(bias_switches(self._changes, base_config), True)
        return changes | replicated_layers(self.options, base_config, self.label)

    def merge(self, base: Tensors, base_config: Mapping[str, Any]) -> MergedTensors:
        if self._reason_for_peft is None:
            return MergedLora(base, base_config, self._files, self.options, self._changes)
        merged = self._merged() if self._merged else None
        if merged is None:
            merged = MergedByPeft(base, base_config, self._files, self.options, self._folder, self._reason_for_peft)
            self._merged = weakref.ref(merged)
        return merged
