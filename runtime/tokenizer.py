"""A model's text side: its tokenizer, its chat template and the tokens that end an answer."""

import functools
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from quiree.runtime.checkpoint import Checkpoint
from quiree.runtime.errors import ArgumentError, about, converted, explaining, needs_extra
from quiree.runtime.files import read_text
from quiree.runtime.manifest import ChatTemplate
from quiree.runtime.model_folders import CONFIG, read_json

TOKENIZER = "tokenizer.json"

Messages = Sequence[Mapping[str, Any]]

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
# What decoding gives for bytes that are not, or not yet, a whole character.
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Templates(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None


def _is_listed(path: Path) -> bool:
    """A link whose target is gone, as in a pruned Hugging Face cache, must not pass for an absent file."""
    return os.path.lexists(path)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if _is_listed(path) else {}


def read_end_tokens(checkpoint: Checkpoint) -> tuple[int, ...]:
    for path in (checkpoint.folder / name for name in ("generation_config.json", CONFIG)):
        content = _optional_json(path)
        with about(path):
            ends = converted(content, _Ends).eos_token_id
        if ends is not None:
            return (ends,) if isinstance(ends, int) else tuple(ends)
    return ()


def read_tokenizer(folder: Path) -> tuple[dict[str, bytes], ChatTemplate | None]:
    """The files for a bundle to carry, and the chat template. A model may have neither."""
    files = {}
    if _is_listed(folder / TOKENIZER):
        # A file that was cut short is refused now, and not at the first prompt.
        read_json(folder / TOKENIZER)
        files[TOKENIZER] = read_text(folder / TOKENIZER).encode()
    settings = _optional_json(folder / "special_tokens_map.json") | _optional_json(
        folder / "tokenizer_config.json"
    )
    settings |= _optional_json(folder / "chat_template.json")
    if _is_listed(folder / "chat_template.jinja"):
        settings["chat_template"] = read_text(folder / "chat_template.jinja")
    with about(folder):
        source = converted(settings, _Templates).chat_template
    if isinstance(source, list):
        source = next((item.template for item in source if item.name == "default"), None)
    tokens = {name: settings.get(name) for name in _SPECIAL_TOKENS}
    texts = {
        name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()
    }
    special = {name: text for name, text in texts.items() if isinstance(text, str)}
    return files, ChatTemplate(source, special) if source else None


class Tokenizer:
    def __init__(self, content: bytes, chat: ChatTemplate | None) -> None:
        with needs_extra("models", "turning text into tokens"):
            import tokenizers
        with explaining(f"can't read the model's {TOKENIZER}"):
            self._tokenizer = tokenizers.Tokenizer.from_buffer(content)
        # A file may ask for either, and would then change a prompt silently.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._chat = chat

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """With `special`, adds the tokens that the model expects around plain text, such as its first."""
        if not isinstance(text, str):
            raise ArgumentError(f"text is a {type(text).__name__}; expected a str")
        with explaining("can't tokenize the text"):
            text.encode()  # The library's own message for a lone surrogate does not say what is wrong.
            return list(self._tokenizer.encode(text, add_special_tokens=special).ids)

    def decode(self, tokens: Iterable[int]) -> str:
        """Leaves out special tokens."""
        with explaining("can't decode the tokens"):
            return str(self._tokenizer.decode(list(tokens)))

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text as the tokens come, in whole characters. It continues that of the tokens `after`."""
        # The library's DecodeStream raises at a stray byte, and may repeat the text of `after`.
        shown, held = list(after), list[int]()
        for token in tokens:
            held.append(token)
            piece = self._added(shown, held)
            if piece and not piece.endswith(_BROKEN):
                yield piece
                shown, held = held, []
        if held and (piece := self._added(shown, held).rstrip(_BROKEN)):
            yield piece

    def _added(self, shown: list[int], held: list[int]) -> str:
        """The text of `held`. Earlier tokens decide whether it begins with a space, or ends a character."""
        before, text = self.decode(shown), self.decode(shown + held)
        for start in (before, before.rstrip(_BROKEN)):
            if text.startswith(start):
                return text.removeprefix(start)
        return self.decode(held)  # A stray byte spoils the byte tokens before it too.

    def chat(self, messages: Messages, **variables: Any) -> list[int]:
        """The prompt for the assistant's next turn. The template also gets `variables`, such as `tools`."""
        if self._chat is None:
            raise ArgumentError("the model has no chat template; give it plain text or token ids")
        if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
            raise ArgumentError(f"messages is a {type(messages).__name__}; expected a list of dicts")
        messages = list(messages)
        for number, message in enumerate(messages):
            if (
                not isinstance(message, Mapping)
                or "role" not in message
                or not {"content", "tool_calls"} & {*message}
            ):
                raise ArgumentError(
                    f"message {number} is {message!r}; expected a dict with a role and content"
                )
        given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        with explaining("the model's chat template failed"):
            text = _compiled(self._chat.source).render(self._chat.special_tokens | given | variables)
        return self.encode(text, special=False)


@functools.cache
def _compiled(source: str) -> Any:
    """Templates are written for the settings, tag, filter and functions that transformers gives them."""
    with needs_extra("models", "a chat template"):
        from jinja2 import ext, nodes
        from jinja2.parser import Parser
        from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(ext.Extension):
        """Marks the assistant's text for training, and changes none of it."""

        tags = {"generation"}  # noqa: RUF012  Jinja declares it so.

        def parse(self, parser: Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)

    def refuse(message: str) -> NoReturn:
        raise ArgumentError(f"the model's chat template refuses these messages: {message}")

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return sandbox.from_string(source, {"raise_exception": refuse, "strftime_now": time.strftime})
