"""Stands in for NKI and, beside it, for the kernels of aws-neuron/nki-library d2ad3a5. They run as torch on the CPU.

Each has the arguments, layouts and limits of the calls that are made. STAND_IN_WRONG and STAND_IN_BROKEN name kernels
that give a wrong result, or fail to compile.
"""

import os

from stand_in_compiler import record


class jit:
    def __init__(self, function):
        self._function, self.name = function, function.__name__

    def __getitem__(self, grid):
        record(event="kernel", name=self.name, grid=grid)
        if self.name in os.environ.get("STAND_IN_BROKEN", "").split():
            raise RuntimeError(f"{self.name} needs more SBUF than there is")
        function, is_wrong = self._function, self.name in os.environ.get("STAND_IN_WRONG", "").split()
        return (lambda *args, **kwargs: function(*args, **kwargs).flip(-1, -2)) if is_wrong else function
