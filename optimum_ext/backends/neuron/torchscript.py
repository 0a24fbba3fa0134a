"""Making a saved TorchScript module fit to publish."""

import shutil
import zipfile
from pathlib import Path


def strip_source_locations(path: Path) -> None:
    """Remove the archive's debug records, which hold each source file's path. torch loads it without them."""
    if not zipfile.is_zipfile(path):
        return
    stripped = path.with_suffix(".stripped")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(stripped, "w") as new:
        for entry in old.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                with old.open(entry) as source, new.open(entry, "w") as target:
                    shutil.copyfileobj(source, target)
    stripped.replace(path)
