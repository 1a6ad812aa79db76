"""Chat templates that write what `record_text` does, for an export whose model has none for it."""

from jaxtrain.data.tokenizer.tokenizer import Tokenizer

_END = "{{ eos_token }}"
_CHAT = (
    "{% if tools %}{{ 'Tools:\\n' }}"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}{{ ':\\n' }}"
    "{% set turn = namespace(parts=[]) %}"
    "{% if message.reasoning_content %}"
    "{% set turn.parts = ['<think>\\n' ~ message.reasoning_content ~ '\\n</think>'] %}{% endif %}"
    "{% if message.content %}{% set turn.parts = turn.parts + [message.content] %}{% endif %}"
    "{% for call in message.tool_calls or [] %}{% set turn.parts = turn.parts + "
    "['<tool_call>\\n' ~ (call.function or call) | tojson ~ '\\n</tool_call>'] %}{% endfor %}"
    "{{ turn.parts | join('\\n') }}"
    "{% if message.role == 'assistant' %}" + _END + "{% else %}{{ '\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_COMPLETION = (
    "{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'assistant' %}" + _END + "{% elif message.content[-1:] | trim %}"
    "{{ '\\n' }}{% endif %}{% endfor %}"
)


def own_template(format: str | None, tokenizer: Tokenizer) -> str | None:
    """The Jinja template for `chat` or `completion`. None where the tokenizer's own one serves."""
    if tokenizer.template and format != "completion":
        return None
    start = tokenizer.prefix
    template = {"chat": _CHAT, "completion": _COMPLETION}.get(format or "")
    return template and (f"{{{{ {start!r} }}}}" if start else "") + template
