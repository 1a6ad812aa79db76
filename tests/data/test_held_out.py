"""A record's side depends on its content alone."""

import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxtrain.data.images.spec import ImageSpec
from jaxtrain.data.images.tasks import prepare_image_tasks
from jaxtrain.data.preparation.packed import Packed
from jaxtrain.data.preparation.paired import Paired
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import prepare_tasks
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer

TOKENIZER, NUMBERS = byte_tokenizer(), range(40)
FORMS = {
    "completion": lambda n: {"prompt": f"{n:02} is", "completion": "x"},
    "chat": lambda n: {
        "messages": [
            {"role": "user", "content": f"{n:02} is"},
            {"role": "assistant", "content": "x"},
        ]
    },
    "pair": lambda n: {"prompt": f"{n:02} is ", "chosen": "x", "rejected": "y", "id": n},
}


def sides(folder, numbers, seed=0, form="completion"):
    """The numbers that are trained on, and those that are held out."""
    (file := folder / "a.jsonl").write_text("\n".join(json.dumps(FORMS[form](n)) for n in numbers))
    layout = Paired() if form == "pair" else Packed()
    options = {"seq_len": 32, "val_fraction": 0.3, "seed": seed, "layout": layout}
    parts = prepare_tasks([TaskSpec("t", str(file))], TOKENIZER, **options).parts["t"]
    prompts = (part.questions.some(999) if part else [] for part in parts)
    texts = ([TOKENIZER.decode(prompt.ids) for prompt in some] for some in prompts)
    return [sorted(int(text.removeprefix("User:")[:3]) for text in some) for some in texts]


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(NUMBERS), max_size=80),
    st.integers(0, 2**31 - 1),
    st.sampled_from(list(FORMS)),
)
def test_no_edit_or_seed_holds_out_a_record_that_was_trained_on(
    tmp_path_factory, edited, seed, form
):
    folder = tmp_path_factory.mktemp("records")
    trained, held_out = sides(folder, NUMBERS)
    assert 5 <= len(held_out) <= 20
    edited = [*edited, trained[0]]
    assert sides(folder, edited, seed, form) == [
        sorted(number for number in edited if number in side) for side in (trained, held_out)
    ]


def test_a_file_with_one_side_alone_trains_without_validation_and_says_so(tmp_path, caplog):
    for side in sides(tmp_path, NUMBERS):
        caplog.clear()
        assert sides(tmp_path, side[:3]) == [side[:3], []]
        assert "too small to validate on, and trains without validation" in caplog.text


def test_rows_of_a_matrix_go_by_their_ids_whatever_their_padding(tmp_path):
    def held_out(order, width, seed):
        matrix = np.zeros((len(order), width), np.int32)
        matrix[:, :3] = np.array(order)[:, None] + 1
        np.save(file := tmp_path / f"{seed}.npy", matrix)
        options = {"seq_len": None, "val_fraction": 0.3, "seed": seed}
        rows = prepare_tasks([TaskSpec("t", str(file))], None, **options).val["t"]
        return {int(row["inputs"][0]) for row in rows}

    assert held_out(NUMBERS, 4, 0) == held_out([*NUMBERS[::-1], *NUMBERS], 6, 1)


def test_pictures_go_by_their_bytes_at_any_size_and_under_any_name(tmp_path):
    def held_out(size, seed):
        options = {"image_size": size, "channels": 3, "val_fraction": 0.3, "seed": seed}
        rows = prepare_image_tasks([ImageSpec("t", str(tmp_path))], **options).val["t"]
        return sorted(int(row["image"][0, 0, 0]) for row in rows)

    def draw(folder):
        (tmp_path / folder).mkdir()
        for shade in NUMBERS:
            Image.new("RGB", (4, 4), (shade, 0, 0)).save(tmp_path / folder / f"{shade}.png")

    draw("one")
    first = held_out(4, 0)
    draw("copies")
    assert held_out(2, 1) == sorted(first * 2)
