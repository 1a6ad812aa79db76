"""Finds each answer of a chat in what a model's own template writes, and what that leaves out."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxtrain.data.text.passages import END, Passage, Piece
from jaxtrain.data.tokenizer.chat_template import PLACEHOLDER, ChatTemplate, Message, Tools
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import DataError

# The chat is rendered up to each answer, so the cost is quadratic in them.
MAX_TURNS = 1000
REASONING_ALIASES = ("reasoning", "thinking")
"""Names under which a turn may have its `reasoning_content` a second time."""
_ANSWER_FIELDS = ("content", "tool_calls", "reasoning_content")


class Rendered(NamedTuple):
    """A record's passages, and what the user is to know. Each note follows "the chat template"."""

    passages: list[Passage]
    notes: list[str]


def render_answers(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    scored: Sequence[bool],
    tools: Tools,
    whole_answers: bool,
) -> Rendered:
    """Scores each answer once, with its end token, behind the prompt that it would have in use.

    Answers share a passage for as long as the template leaves the text before them as it was.
    With `whole_answers`, what a template cuts from an answer, such as its reasoning, is put back.

    Raises:
        DataError: The template refuses the chat, or writes nothing of a scored answer.
    """
    if len(messages) > MAX_TURNS:
        raise DataError(f"A chat has {len(messages)} turns; the limit is {MAX_TURNS}.")
    template = tokenizer.template
    assert template is not None
    passages: list[Passage] = []
    notes, done, checked = set[str](), "", 0
    for index in (index for index, is_scored in enumerate(scored) if is_scored):
        chat = messages[: index + 1]
        text = template.render(chat, tools)
        text = _with_whole_answer(template, chat, tools, text) if whole_answers else text
        prompt = template.render(chat[:-1], tools, cue=True) if index else None
        if prompt is None or not text.startswith(prompt):
            if index:
                notes.add("cues an answer with other text than it writes before one")
            prompt = _text_before_answer(template, chat, tools, text)
        answer, has_end = _up_to_end(tokenizer, text[len(prompt) :], chat[-1])

        unused = list(_unused_fields(template, chat, tools, text, checked))
        _require_answer(chat, answer, [key for turn, key in unused if turn == index])
        notes.update(_note(chat[turn], key) for turn, key in unused)
        if tools and not checked and _renders_as(template, chat, None, text):
            notes.add("leaves out `tools`")
        checked = index + 1

        if not done or len(prompt) == len(done) or not prompt.startswith(done):
            passages.append(Passage([], whole=not tokenizer.piecewise and bool(prompt)))
            done = ""
        passages[-1].pieces.extend([Piece(prompt[len(done) :], False), Piece(answer, True)])
        done = prompt + answer
        if not has_end:
            notes.add("ends an answer with no special token, so end-of-text is added")
            passages[-1].pieces.append(END)
            done = ""  # A prompt in use has no such token.
    return Rendered(passages, sorted(notes))


def _with_whole_answer(
    template: ChatTemplate, chat: Sequence[Message], tools: Tools, text: str
) -> str:
    """`text`, with all of the last turn's content where the template has written a part of it."""
    content = chat[-1].get("content", "").strip()
    if content in text or (words := "".join(content.split())) in "".join(text.split()):
        return text
    frame = template.render([*chat[:-1], {**chat[-1], "content": PLACEHOLDER}], tools)
    before, found, after = frame.rpartition(PLACEHOLDER)
    is_cut = found and len("".join(text.split())) - len("".join((before + after).split())) < len(
        words
    )
    return before + content + after if is_cut else text


def _text_before_answer(
    template: ChatTemplate, chat: Sequence[Message], tools: Tools, text: str
) -> str:
    """The start of `text` that is the same whatever the last turn says."""
    other = template.render([*chat[:-1], {"role": "assistant", "content": PLACEHOLDER}], tools)
    shared = os.path.commonprefix([text, other])  # noqa: RUF071 (These are no paths.)
    if len(chat) > 1:
        if not shared:
            raise DataError(
                "The chat template rewrites earlier text so far that an answer has no prompt. Use "
                "prompt and completion records instead."
            )
        return shared
    # Templates fail on an empty chat, so a first turn's cue is taken from another chat.
    question = [{"role": "user", "content": PLACEHOLDER}]
    cue = template.render(question, cue=True).removeprefix(template.render(question))
    return shared[: shared.rindex(cue) + len(cue)] if cue in shared else shared


def _up_to_end(tokenizer: Tokenizer, answer: str, message: Message) -> tuple[str, bool]:
    """The text of an answer without what follows its end token, and whether it has one."""
    if tokenizer.piecewise:
        return answer.rstrip(), True
    content = message.get("content", "").strip()
    content_end = answer.index(content) + len(content) if content in answer else 0
    for stop in tokenizer.stop_texts:
        if (found := answer.rfind(stop, content_end)) >= 0:
            return answer[: found + len(stop)], True
    return answer.rstrip(), False


def _unused_fields(
    template: ChatTemplate, chat: Sequence[Message], tools: Tools, text: str, first: int
) -> Iterator[tuple[int, str]]:
    """The turn and name of each field, from turn `first` on, that has no bearing on `text`."""
    for turn, message in enumerate(chat[first:], first):
        for key, value in message.items():
            if key in ("role", *REASONING_ALIASES) or not value:
                continue
            if key == "content" and value.strip() in text:
                continue
            names = (key, *REASONING_ALIASES) if key == "reasoning_content" else (key,)
            changed = {name: message[name] for name in message if name not in names}
            if isinstance(value, str):
                changed |= {name: PLACEHOLDER * len(value) for name in names if name in message}
            if _renders_as(template, [*chat[:turn], changed, *chat[turn + 1 :]], tools, text):
                yield turn, key


def _renders_as(template: ChatTemplate, chat: Sequence[Message], tools: Tools, text: str) -> bool:
    try:
        return template.render(chat, tools) == text
    except DataError:
        return False


def _require_answer(chat: Sequence[Message], answer: str, unused: Sequence[str]) -> None:
    given = [key for key in _ANSWER_FIELDS if chat[-1].get(key)]
    if not answer or (given and set(given) <= set(unused)):
        raise DataError(
            f"The model's chat template writes nothing of turn {len(chat)}, an answer that has "
            f"{' and '.join(given) or 'no text'}. Use a model whose template writes that, give "
            "the turn `weight: 0`, or remove the record."
        )


def _note(message: Message, key: str) -> str:
    return f"leaves out {message['role']} turns" if key == "content" else f"leaves out `{key}`"
