"""From a prompt, in any of its forms, to tokens."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from ..chat.conversation import ChatOptions, Encoded, encode_chat
from ..chat.images import ImageExpander, has_images
from ..chat.messages import ChatTemplate, check_unicode
from ..errors import InputError

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


def is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and all(isinstance(token, Integral) for token in prompt)


def is_messages(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and all(isinstance(message, Mapping) for message in prompt)


def is_one_prompt(prompts: Any) -> bool:
    """Whether this is one prompt, and not a batch of them."""
    if isinstance(prompts, str) or getattr(prompts, "ndim", None) == 1:
        return True
    return len(prompts) > 0 and (isinstance(prompts[0], Integral | Mapping) or getattr(prompts[0], "ndim", None) == 0)


def token_list(ids: Any) -> list[int]:
    """No id, one or several, as a list. Tensors and arrays may stand for the whole or for any of its items."""
    ids = _to_python(ids)
    if ids is None or isinstance(ids, Integral):
        return [] if ids is None else [int(ids)]
    if isinstance(ids, list | tuple | set | frozenset) and not is_token_ids(ids):
        items = map(_to_python, ids)
        ids = [item[0] if is_token_ids(item) and len(item) == 1 else item for item in items]
    if not is_token_ids(ids):
        raise InputError(f"Expected a token id or a list of them, not {ids!r:.80}.")
    return [int(token) for token in ids]


def _to_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def tokenize(
    prompt: Any,
    tokenizer: Any,
    add_special_tokens: bool = True,
    options: ChatOptions = ChatOptions(),  # noqa: B008  (a tuple)
    special_tokens: Callable[[], Mapping[str, int]] = dict,
    images: ImageExpander | None = None,
) -> Encoded:
    """Encode a prompt in any of its forms. Control tokens in a text prompt count. See `encode_chat` for the rest."""
    is_ids = hasattr(prompt, "tolist") or (
        isinstance(prompt, list | tuple) and all(isinstance(_to_python(item), Integral) for item in prompt)
    )
    if tokenizer is None and not is_ids:
        raise InputError("This model has no tokenizer, so it takes token ids, and no text.")
    if not is_ids and is_messages(prompt):
        return encode_chat(ChatTemplate(tokenizer, options.tools), prompt, options, special_tokens, None, images)
    if options.tools or options.variables or options.tool_choice != "auto":
        raise InputError("tools, tool_choice and chat_template_kwargs are for a chat, so give the prompt as messages.")
    if is_ids:
        tokens = token_list(prompt)
    elif isinstance(prompt, str):
        check_unicode(prompt)
        tokens = tokenizer.encode(prompt, add_special_tokens=add_special_tokens) if prompt else []
    else:
        raise InputError(f"A prompt is text, a list of messages or a list of token ids, not {prompt!r:.80}.")
    return Encoded(tokens, grammar=options.answer.grammar if options.answer else None)


def tokenize_prefix(prompt: Any, tokenizer: Any, add_special_tokens: bool = True) -> list[int]:
    """A prefix's tokens. Messages that a user's turn will follow get what the template writes before its text."""
    if is_messages(prompt) and has_images(prompt):
        raise InputError("A saved prefix or a system prompt can't hold an image. is_prefix_caching reuses one.")
    if not (is_messages(prompt) and prompt) or prompt[-1].get("role") == "user":
        return tokenize(prompt, tokenizer, add_special_tokens)[0]
    one, other = (tokenize([*prompt, {"role": "user", "content": text}], tokenizer)[0] for text in ("A", "0"))
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return one[: next(differences, None)]
