"""Renders a model's own Jinja chat template, in a sandbox, as `transformers` would."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxtrain.errors import DataError

# Finding the assistant's turns renders the chat up to each, so the cost is quadratic in them.
MAX_TURNS = 1000
_MAX_CHARS = 64 << 20
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def render_turns(
    settings: Mapping[str, Any], turns: Sequence[Sequence[str]]
) -> list[tuple[str, bool]]:
    """A chat as `(text, scored)` pieces. Each answer is scored, with the token that ends it.

    Args:
        settings: a tokenizer's `chat_template` and special tokens.
        turns: `(role, text)` pairs. Unless the last is the assistant's, the cue to answer follows.

    Raises:
        DataError: the template refuses the chat, or its answers cannot be told apart.
    """
    if len(turns) > MAX_TURNS:
        raise DataError(f"A chat has {len(turns)} turns; the limit is {MAX_TURNS}.")
    messages = [{"role": role, "content": text} for role, text in turns]
    pieces, done = [], ""

    def add(text: str, scored: bool) -> None:
        nonlocal done
        if not text.startswith(done):
            raise DataError(
                "The chat template rewrites earlier text as a chat goes on, so the assistant's "
                "turns cannot be found in it. Use prompt and completion records instead."
            )
        if new := text[len(done) :]:
            pieces.append((new, scored))
        done = text

    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            add(_render(settings, messages[:index], cue=True), scored=False)
            add(_render(settings, messages[: index + 1], cue=False).rstrip(), scored=True)
    if messages[-1]["role"] != "assistant":
        add(_render(settings, messages, cue=True), scored=False)
    return pieces


def _render(settings: Mapping[str, Any], messages: list[dict[str, str]], cue: bool) -> str:
    tokens = {name: value for name, value in settings.items() if name.endswith("_token")}
    parts, size = [], 0
    try:
        template = _compile(settings["chat_template"])
        for part in template.generate(messages=messages, add_generation_prompt=cue, **tokens):
            parts.append(part)
            if (size := size + len(part)) > _MAX_CHARS:
                raise ValueError("it writes over 64 million characters")
    except Exception as error:  # A template is a program, and may raise anything.
        raise DataError(f"The model's chat template failed: {str(error)[:300]}") from None
    return "".join(parts)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # `strftime_now` is left out on purpose: today's date would change the data from day to day.
    environment.globals["raise_exception"] = refuse
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # `{% generation %}` only marks text for `transformers`; here it is a plain block.
    source = _GENERATION_TAG.sub(lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", source)
    return environment.from_string(source)
