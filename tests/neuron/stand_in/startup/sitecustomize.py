"""Shows a rank's own process the devices that the test has plugged in."""

import os
from pathlib import Path

from optimum_ext.backends.neuron import host

host.ROOT = Path(os.environ["STAND_IN_ROOT"])
