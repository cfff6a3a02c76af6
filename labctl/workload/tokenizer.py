"""Counts tokens locally, for sizing an engine and for servers that report no usage."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import tokenizers

from labctl.core.errors import InputError
from labctl.core.messages import Message, plain_text, text_of_message
from labctl.core.request_kinds import RequestKind
from labctl.models import hub
from labctl.workload.vocabulary import WORDS

if TYPE_CHECKING:
    import jinja2

_VOCABULARY_FILE, _CONFIG_FILE, _TEMPLATE_FILE = hub.TOKENIZER_FILES
_FEWEST_WORDS = 16
# transformers' own tag. It marks the assistant's text for training, and changes none of it.
_GENERATION = re.compile(r"(\{%[-+]?\s*(end)?)generation(?=\s*[-+]?%\})")


class Tokenizer:
    def __init__(self, name: str, folder: Path) -> None:
        self._name, self.folder = name, folder
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / _VOCABULARY_FILE)).compile()
            config = folder / _CONFIG_FILE
            self._config: dict[str, Any] = json.loads(config.read_bytes()) if config.exists() else {}
        except Exception as error:  # The library raises bare Exceptions.
            raise InputError(f"cannot read the {_VOCABULARY_FILE} of {name}: {error}") from error

    @classmethod
    def named(cls, name: str) -> "Tokenizer":
        return cls(name, hub.find(name).fetch(hub.TOKENIZER_FILES))

    @classmethod
    def from_model_folder(cls, name: str, folder: Path, kind: RequestKind) -> "Tokenizer | None":
        """The tokenizer in a model's own folder. None if it is in a format that only the engine can read."""
        if not (folder / _VOCABULARY_FILE).exists():
            if not (folder / _CONFIG_FILE).exists():
                raise InputError(
                    f"{name} was saved without its tokenizer; name the one it was trained with as --tokenizer"
                )
            return None
        tokenizer = cls(name, folder)
        if not tokenizer._template and kind.uses_chat_template:
            raise InputError(f"{name} has no chat template; pass --endpoint completions")
        return tokenizer

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        return list(self._encoding(text, special_tokens).ids)

    def count(self, text: str, special_tokens: bool = False) -> int:
        return len(self._encoding(text, special_tokens))

    def _encoding(self, text: str, special_tokens: bool) -> tokenizers.Encoding:
        return self._tokenizer.encode(text, add_special_tokens=special_tokens, padding=None, truncation=None)

    def count_prompt(
        self, messages: Sequence[Message], kind: RequestKind, fields: Mapping[str, Any] | None = None
    ) -> int:
        """Counts as the server does: with the chat template, or else with the start token.

        The `tools` among the request's `fields` count too. Images, audio and video do not.
        """
        if not kind.uses_chat_template or not self._template:
            return sum(self.count(text, special_tokens=True) for text in kind.model_inputs(messages))
        return self.count(self._render(self._template, messages, fields or {}))

    def encode_prompt(self, messages: Sequence[Message], kind: RequestKind, fields: Mapping[str, Any]) -> list[int]:
        """The tokens that `count_prompt` counts, for a kind of request that generates text."""
        if not kind.uses_chat_template or not self._template:
            return self.encode(plain_text(messages), special_tokens=True)
        return self.encode(self._render(self._template, messages, fields))

    def _render(self, default: "jinja2.Template", messages: Sequence[Message], fields: Mapping[str, Any]) -> str:
        tools = fields.get("tools")
        template = (self._tool_template if tools else None) or default
        try:
            variables = {
                "add_generation_prompt": fields.get("add_generation_prompt", True),
                **fields.get("chat_template_kwargs", {}),
                "messages": [_for_template(message) for message in messages],
                "tools": tools,
            }
            return template.render(variables)
        except Exception as error:  # A template may raise anything.
            raise InputError(f"the chat template of {self._name} rejects a prompt: {error}") from error

    def single_token_words(self) -> Sequence[str]:
        """The synthetic words that this tokenizer encodes as one token, at any position in a prompt."""
        words = [word for word in WORDS if self.count(word) == 1 and self.count(f"{word} {word}") == 2]
        if len(words) < _FEWEST_WORDS:
            raise InputError(f"the tokenizer of {self._name} splits common English words; pass --prompts")
        return words

    @cached_property
    def _template(self) -> "jinja2.Template | None":
        return self._compiled("default")

    @cached_property
    def _tool_template(self) -> "jinja2.Template | None":
        """Some models have a second template for requests with tools."""
        return self._compiled("tool_use")

    def _compiled(self, name: str) -> "jinja2.Template | None":
        """Compiles a chat template as transformers does. It runs in a sandbox, because it is untrusted code."""
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        file = self.folder / _TEMPLATE_FILE
        source = file.read_text(encoding="utf-8") if file.exists() else self._config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get(name)
        if not source:
            return None

        def raise_exception(message: str) -> NoReturn:
            raise TemplateError(message)

        names = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._config.items()
            if name.endswith("_token") and token
        } | {"raise_exception": raise_exception, "strftime_now": datetime.now().strftime}
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        source = _GENERATION.sub(lambda tag: tag[1] + ("if" if tag[2] else "if 1"), source)
        try:
            return sandbox.from_string(source, globals=names)
        except TemplateError as error:
            raise InputError(f"cannot read the chat template of {self._name}: {error}") from error


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, so the token count would differ from the server's."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _for_template(message: Message) -> Message:
    """Templates expect text as the content, and an object as the arguments of a tool call."""
    message = message | {"content": text_of_message(message)}
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [call | {"function": dict(call["function"])} for call in calls]
        for call in message["tool_calls"]:
            with contextlib.suppress(KeyError, TypeError, ValueError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message
