"""Renders a model's own Jinja chat template, in a sandbox, as `transformers` would."""

import datetime
import functools
import json
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxtrain.data.records.media import PICTURE
from jaxtrain.errors import ConfigError, DataError

Message = Mapping[str, Any]
"""A turn: its `role` and `content`, and perhaps `tool_calls`, `reasoning_content` and more."""
Tools = Sequence[Mapping[str, Any]] | None

DATE_KEY = "jaxtrain_date"
"""The setting with the date that `strftime_now` gives. A run stores it, so its ids never change."""
PICTURE_KEY = "image_token"
"""The setting of a tokenizer whose template takes a turn as a list of texts and pictures."""
PLACEHOLDER = "\ue000"
"""A turn's content that is in no template's own text."""

_MAX_CHARS = 64 << 20
MAX_SECONDS = 3
_clock = threading.local()
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    """The `chat_template` of a tokenizer's settings, with its special tokens."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._source = settings["chat_template"]
        self._variables = {k: v for k, v in settings.items() if k.endswith("_token")}
        if DATE_KEY in settings:
            date = datetime.datetime.fromisoformat(settings[DATE_KEY])
            self._variables["strftime_now"] = date.strftime

    def render(self, messages: Sequence[Message], tools: Tools = None, cue: bool = False) -> str:
        """A chat's text; with `cue`, up to where the next answer starts.

        Raises:
            DataError: The template refuses the chat.
            ConfigError: It takes over `MAX_SECONDS` of the processor's time.
        """
        if PICTURE_KEY in self._variables:
            messages = [_in_parts(message) for message in messages]
        chat = {"messages": [_aliased(message) for message in messages], "tools": tools or None}
        parts, size = [], 0
        _clock.end = time.thread_time() + MAX_SECONDS
        try:
            for part in _compile(self._source).generate(
                **chat, documents=None, add_generation_prompt=cue, **self._variables
            ):
                parts.append(part)
                if (size := size + len(part)) > _MAX_CHARS:
                    raise ValueError("it writes over 64 million characters")
        except ConfigError:  # No other record would fare better.
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(f"The model's chat template failed: {str(error)[:300]}") from None
        return "".join(parts)

    @functools.cached_property
    def cue(self) -> str:
        """What follows a question's text when an answer is due, without space at its ends."""
        try:
            text = self.render([{"role": "user", "content": PLACEHOLDER}], cue=True)
        except DataError:  # That shows when it is used.
            return ""
        return text.rpartition(PLACEHOLDER)[2].strip()

    def endings(self) -> list[str]:
        """What follows the text of an answer, and the arguments of a call if it writes calls."""
        call = {"name": "f", "arguments": {"x": PLACEHOLDER}}
        calls = [{"id": "abcdefghi", "type": "function", "function": call}]
        endings = []
        answers: list[dict[str, Any]] = [
            {"content": PLACEHOLDER},
            {"content": "", "tool_calls": calls},
        ]
        for answer in answers:
            chat: list[Message] = [{"role": "user", "content": "a"}, {"role": "assistant"} | answer]
            try:
                _, found, ending = self.render(chat).rpartition(PLACEHOLDER)
            except DataError:  # A template may refuse calls; any other fault shows when it is used.
                continue
            if found:
                endings.append(ending)
        return endings


def _in_parts(message: Message) -> Message:
    """The turn with its text split at the places of pictures."""
    parts = [
        {"type": "image"} if text == PICTURE else {"type": "text", "text": text}
        for text in re.split(f"({PICTURE})", message.get("content", ""))
        if text
    ]
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


def _aliased(message: Message) -> Message:
    """Some templates read the reasoning as `thinking`."""
    if "reasoning_content" in message:
        return {"thinking": message["reasoning_content"], **message}
    return message


def _check_clock() -> None:
    if time.thread_time() > _clock.end:
        raise ConfigError(
            f"The model's chat template has not ended after {MAX_SECONDS} seconds. Repair its "
            "chat_template, or use another model."
        )


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_clock()
        yield item


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    from jinja2 import nodes
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Bounded(ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset({"*", "**"})

        def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
            _check_clock()
            return super().call(context, function, *arguments, **named)

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            a, b = (len(x) if hasattr(x, "__len__") else abs(x) for x in (left, right))
            if (a * b > _MAX_CHARS) if operator == "*" else (max(a, b) > 1000):
                raise ValueError(f"its {operator} gives too large a value")
            return super().call_binop(context, operator, left, right)

    def refuse(message: str) -> None:
        raise ValueError(message)

    environment = Bounded(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = refuse
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # `{% generation %}` only marks text for `transformers`; here it is a plain block.
    source = _GENERATION_TAG.sub(lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", source)
    environment.filters["timed"], tree = _timed, environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "timed", [], [], None, None, lineno=loop.lineno)
    tree.set_environment(environment)
    template = environment.from_string(tree)
    template.globals = dict(template.globals)  # Each rendering copies them; a ChainMap is slow.
    return template
