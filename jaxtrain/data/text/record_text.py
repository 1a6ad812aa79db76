"""The text that a record is trained as, and that a prompt is given as."""

import json
from collections.abc import Sequence

from jaxtrain.data.records.record import Format, Record, as_two_turns
from jaxtrain.data.text.passages import END, Passage, Piece
from jaxtrain.data.text.template_chats import REASONING_ALIASES, Rendered, render_answers
from jaxtrain.data.tokenizer.chat_template import Message, Tools
from jaxtrain.data.tokenizer.tokenizer import A_LINE, Tokenizer

_DEFAULT_FIELDS = {"role", "content", "reasoning_content", "tool_calls", *REASONING_ALIASES}


def render(record: Record, tokenizer: Tokenizer | None = None) -> list[Piece]:
    """The pieces of a record, and of a chat under the default template. The last is scored."""
    if record.format == "chat":
        messages = _without_markers(record.messages, tokenizer)
        return _default_chat(messages, record.scored, record.tools, tokenizer)
    if record.format == "text":
        text = record.content
        if tokenizer and not tokenizer.piecewise:
            text = _without_suffix(text, (tokenizer.eot_text,))
        return [*_opening(text, True, tokenizer), END]
    if record.format == "pieces":
        (first, is_scored), *rest = record.content
        later = [Piece(text, scored, A_LINE) for text, scored in rest if text]
        return [*_opening(first, is_scored, tokenizer), *later, END]
    prompt, completion = record.content
    answer = _answer(completion, True, A_LINE if prompt else "", tokenizer)
    return _opening(_separated(prompt), False, tokenizer) + answer


def as_chat(record: Record, tokenizer: Tokenizer) -> Record:
    """A prompt and its completion as two turns, unless the prompt has the template's marks."""
    if record.format != "completion" or not (prompt := record.content[0]).strip():
        return record
    if tokenizer.template is None or is_templated(prompt, tokenizer):
        return record
    return as_two_turns(record)


def is_templated(prompt: str, tokenizer: Tokenizer) -> bool:
    """Whether a prompt has been through the tokenizer's chat template already."""
    cue = tokenizer.template.cue if tokenizer.template else ""
    return bool(cue) and prompt.rstrip().endswith(cue)


def render_record(record: Record, tokenizer: Tokenizer, whole_answers: bool = True) -> Rendered:
    """One passage, unless a model's own chat template needs more. See `render_answers`."""
    notes = []
    if record.format == "chat":
        if tokenizer.template:
            messages = _without_markers(record.messages, tokenizer)
            return render_answers(tokenizer, messages, record.scored, record.tools, whole_answers)
        unused = set[str]().union(*record.messages) - _DEFAULT_FIELDS
        notes = [f"leaves out `{key}`" for key in sorted(unused)]
    return Rendered([Passage(render(record, tokenizer))], notes)


def render_prompt(prompt: str, format: Format, tokenizer: Tokenizer | None) -> Passage:
    """What the model reads before it answers `prompt`."""
    if format == "chat" and tokenizer and is_templated(prompt, tokenizer):
        format = "completion"
    if format == "chat" and prompt:
        return render_history([{"role": "user", "content": prompt}], tokenizer)
    text = _separated(prompt) if format == "completion" else prompt
    return Passage(_opening(text, False, tokenizer))


def render_history(messages: Sequence[Message], tokenizer: Tokenizer | None) -> Passage:
    """A chat so far, and the cue to answer."""
    messages = _without_markers(messages, tokenizer)
    if tokenizer and tokenizer.template:
        text = tokenizer.template.render(messages, cue=True)
        return Passage([Piece(text, False)], whole=not tokenizer.piecewise)
    chat = [*messages, {"role": "assistant", "content": ""}]
    return Passage(_default_chat(chat, [False] * len(chat), None, tokenizer)[:-1])


def _default_chat(
    messages: Sequence[Message], scored: Sequence[bool], tools: Tools, tokenizer: Tokenizer | None
) -> list[Piece]:
    """Each turn under its role's name. The last must be the assistant's."""
    pieces: list[Piece] = []
    context = "Tools:\n" + "".join(f"{_json(tool)}\n" for tool in tools) if tools else ""
    for message, is_scored in zip(messages, scored, strict=True):
        context += f"{message['role'].capitalize()}:\n"
        if message["role"] != "assistant":
            context += f"{_default_turn(message)}\n"
            continue
        if pieces:
            pieces.append(Piece(context, False, after=tokenizer.eot_text if tokenizer else ""))
        else:
            pieces += _opening(context, False, tokenizer)
        pieces += _answer(_default_turn(message), is_scored, A_LINE, tokenizer)
        context = ""
    return pieces


def _default_turn(message: Message) -> str:
    parts = [message.get("content")]
    if reasoning := message.get("reasoning_content"):
        parts.insert(0, f"<think>\n{reasoning}\n</think>")
    for call in message.get("tool_calls", ()):
        parts.append(f"<tool_call>\n{_json(call.get('function', call))}\n</tool_call>")
    return "\n".join(filter(None, parts))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _separated(prompt: str) -> str:
    return f"{prompt}\n" if prompt and not prompt[-1].isspace() else prompt


def _opening(text: str, scored: bool, tokenizer: Tokenizer | None) -> list[Piece]:
    """A first piece, behind the tokenizer's start token, such as `<s>`."""
    if tokenizer is None or not tokenizer.prefix:
        return [Piece(text, scored)]
    if tokenizer.piecewise:
        return [Piece(tokenizer.prefix + text, scored)]
    texts = [tokenizer.prefix, text.removeprefix(tokenizer.prefix)]
    return [Piece(text, scored) for text in texts if text]


def _answer(text: str, scored: bool, after: str, tokenizer: Tokenizer | None) -> list[Piece]:
    """An answer and the token that ends it, which may be one that the text has."""
    if tokenizer and not tokenizer.piecewise and text.rstrip().endswith(tokenizer.stop_texts):
        return [Piece(text.rstrip(), scored, after)]
    end = END if scored else Piece("", scored=False)
    return [Piece(text, scored, after), end] if text else [end]


def _without_markers(messages: Sequence[Message], tokenizer: Tokenizer | None) -> list[Message]:
    """The turns without the start and end tokens that a template adds."""
    if tokenizer is None or tokenizer.piecewise:
        return list(messages)
    cleaned: list[Message] = []
    for message in messages:
        text = message.get("content", "")
        bare = text if cleaned else text.removeprefix(tokenizer.prefix)
        if message["role"] == "assistant":
            bare = _without_suffix(bare, tokenizer.stop_texts)
        cleaned.append(message if bare == text else {**message, "content": bare})
    return cleaned


def _without_suffix(text: str, markers: Sequence[str]) -> str:
    trimmed = text.rstrip()
    for marker in markers:
        if trimmed.endswith(marker):
            return trimmed.removesuffix(marker)
    return text
