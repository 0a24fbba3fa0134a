from nki.language import ndarray


class SbufManager:
    def __init__(self, sb_lower_bound, sb_upper_bound, logger):
        self._scopes = 0

    def open_scope(self):
        self._scopes += 1

    def close_scope(self):
        self._scopes -= 1

    def alloc_stack(self, shape, dtype, buffer):
        assert self._scopes
        return ndarray(shape, dtype, buffer)
