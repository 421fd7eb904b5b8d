"""A checkpoint's own tokenizer and chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from nybble._checks import one_line, show
from nybble.checkpoint import Checkpoint

# Configs often name only the token that ends a document, while chat turns end with one of these.
_END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Text:
    def __init__(self, tokenizer: Any, special: Mapping[str, str], templates: Mapping[str, str]) -> None:
        """`special` has entries such as ``bos_token``. `templates` are named, and the usual one "default"."""
        self._tokenizer, self._special, self._templates = tokenizer, special, templates

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> "Text | None":
        if (definition := checkpoint.text("tokenizer.json")) is None:
            return None
        settings = checkpoint.json("tokenizer_config.json")
        try:
            tokenizer = _tokenizer(definition, settings.get("added_tokens_decoder") or {})
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"the tokenizer of {checkpoint.name} cannot be read: {one_line(error)}") from None
        special = _special_tokens(checkpoint.json("special_tokens_map.json")) | _special_tokens(settings)
        templates = _templates(
            checkpoint.text("chat_template.jinja")
            or settings.get("chat_template")
            or checkpoint.json("chat_template.json").get("chat_template")
        )
        return cls(tokenizer, special, templates)

    def stop_tokens(self) -> set[int]:
        names = [name for name in _END_OF_TURN if any(name in source for source in self._templates.values())]
        names.append(self._special.get("eos_token", ""))
        return {token for name in names if (token := self._tokenizer.token_to_id(name)) is not None}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"prompt has {text[error.start]!r}, but must be valid Unicode text") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[object], options: Mapping[str, Any]) -> list[int]:
        from nybble.engine.template import render

        source = (options.get("tools") and self._templates.get("tool_use")) or self._templates.get("default")
        if not source:
            raise ValueError("prompt is a chat, but the model has no chat template; give it plain text (--raw)")
        return self.encode(render(source, messages, {**self._special, **options}), add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        """Ids that only pad the model's vocabulary have no text."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


def _tokenizer(definition: str, added: Mapping[str, Mapping[str, Any]]) -> Any:
    from tokenizers import AddedToken, Tokenizer

    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # tokenizer_config.json may list tokens beyond those of tokenizer.json.
    for token in (added[key] for key in sorted(added, key=int)):
        if tokenizer.token_to_id(token["content"]) is None:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            tokenizer.add_tokens([AddedToken(token["content"], **flags)])
    return tokenizer


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Entries such as ``bos_token``, which are strings or records with a ``content``."""
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def _templates(entry: Any) -> dict[str, str]:
    """One template, or a list of named ones."""
    if isinstance(entry, str):
        return {"default": entry}
    try:
        return {item["name"]: str(item["template"]) for item in entry or ()}
    except (KeyError, TypeError):
        raise ValueError(f"chat_template is {show(entry)}, but must be a string or a list of named ones") from None
