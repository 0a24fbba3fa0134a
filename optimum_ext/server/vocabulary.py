"""The tokens, as the API shows them."""

from ..api.generation_options import engine_defaults
from ..errors import InputError
from ..runner.assets import ModelAssets


class Vocabulary:
    def __init__(self, assets: ModelAssets, size: int) -> None:
        if (tokenizer := assets.tokenizer) is None:
            raise InputError("A server needs a tokenizer, and this model has none. Name one with --tokenizer.")
        self.tokenizer, self.guidance = tokenizer, assets.guidance(size)
        self.defaults = engine_defaults(assets.generation_config)
        tokenizer.model_max_length = 1 << 62  # or it logs a warning for a prompt that we go on to refuse
        tokenizer.encode("a")  # the first call may change its settings, which two threads can't do at once
        self.longest_token = max(map(len, tokenizer.get_vocab()))
        added = tokenizer.added_tokens_decoder
        self._added = {token: each.content for token, each in added.items()}
        self.special = {*tokenizer.all_special_ids, *(token for token, each in added.items() if each.special)}

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        if self.guidance.tokenizer is None:
            return self.tokenizer.decode([token]).encode()
        return self.guidance.tokenizer.decode_bytes([token])

    def name_of(self, token: int) -> str:
        """A token's text, or OpenAI's spelling of its bytes if it is only part of a character."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
