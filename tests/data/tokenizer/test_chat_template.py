import datetime

import pytest

from jaxtrain.data.records.record import Record
from jaxtrain.data.text.record_text import render_prompt, render_record
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.errors import DataError

TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
<{{ message.role }}>{% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}

{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""
END = "<|endoftext|>"
CHAT = [
    ("system", "Be brief."),
    ("user", "Hi {{ 7*7 }}"),
    ("assistant", " Hello "),
    ("user", "Bye"),
    ("assistant", "再见"),
]


def under(template, piecewise=False, **settings):
    settings |= {"chat_template": template, "bos_token": "<s>", "eos_token": END}
    return Tokenizer(byte_tokenizer().to_json(), settings, piecewise=piecewise)


@pytest.mark.parametrize("piecewise", [False, True])
def test_only_the_assistants_turns_are_scored_with_the_token_that_ends_them(piecewise):
    (passage,) = render_record(Record("chat", CHAT), under(TEMPLATE, piecewise)).passages
    assert [piece[:2] for piece in passage.pieces] == [
        (f"<s><system>Be brief.{END}\n<user>Hi {{{{ 7*7 }}}}{END}\n<assistant>", False),
        (f"Hello{END}", True),
        (f"\n<user>Bye{END}\n<assistant>", False),
        (f"再见{END}", True),
    ]


def test_a_prompt_ends_with_the_cue_to_answer():
    (piece,) = render_prompt("Hi", "chat", under(TEMPLATE)).pieces
    assert piece[:2] == (f"<s><user>Hi{END}\n<assistant>", False)


def test_a_template_gets_the_date_that_is_stored_with_the_tokenizer():
    template = "{{ strftime_now('%d %b %Y') if strftime_now is defined else 'no date' }}"
    before = datetime.date.today().isoformat()
    assert under(template).settings["jaxtrain_date"] >= before
    assert under(template, jaxtrain_date="2021-03-04").template.render([]) == "04 Mar 2021"
    assert under(template, piecewise=True).template.render([]) == "no date"


@pytest.mark.parametrize(
    "template, message",
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('no system turns') }}", "no system turns"),
        ("{% for %}", "template failed"),
        ("{{ messages[-1].content }}", "rewrites earlier text"),
        ("{{ messages[0].content }}", "writes nothing of turn 3"),
    ],
)
def test_a_template_that_misbehaves_is_refused(template, message):
    with pytest.raises(DataError, match=message):
        render_record(Record("chat", CHAT), under(template))


def test_a_chat_of_too_many_turns_is_refused():
    with pytest.raises(DataError, match="1001 turns"):
        render_record(Record("chat", [("assistant", "a")] * 1001), under(TEMPLATE))
