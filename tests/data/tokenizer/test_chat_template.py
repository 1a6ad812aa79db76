import pytest

from jaxtrain.data.tokenizer.chat_template import render_turns
from jaxtrain.errors import DataError

TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
<{{ message.role }}>{% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}

{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""
SETTINGS = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "</s>"}
CHAT = [
    ("system", "Be brief."),
    ("user", "Hi {{ 7*7 }}"),
    ("assistant", " Hello "),
    ("user", "Bye"),
]


def test_only_the_assistants_turns_are_scored_with_the_token_that_ends_them():
    assert render_turns(SETTINGS, [*CHAT, ("assistant", "再见")]) == [
        ("<s><system>Be brief.</s>\n<user>Hi {{ 7*7 }}</s>\n<assistant>", False),
        ("Hello</s>", True),
        ("\n<user>Bye</s>\n<assistant>", False),
        ("再见</s>", True),
    ]


def test_a_prompt_ends_with_the_cue_to_answer():
    assert render_turns(SETTINGS, [("user", "Hi")]) == [("<s><user>Hi</s>\n<assistant>", False)]


@pytest.mark.parametrize(
    "template, message",
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('no system turns') }}", "no system turns"),
        ("{% for %}", "template failed"),
        ("{{ messages[-1].content }}", "rewrites earlier text"),
    ],
)
def test_a_template_that_misbehaves_is_refused(template, message):
    with pytest.raises(DataError, match=message):
        render_turns({"chat_template": template}, CHAT)


def test_a_chat_of_too_many_turns_is_refused():
    with pytest.raises(DataError, match="1001 turns"):
        render_turns({"chat_template": ""}, [("user", "a")] * 1001)
