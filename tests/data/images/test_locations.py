"""Location tokens, against Florence-2's own post-processor."""

import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.images.locations import Region, parse_regions, write_boxes
from jaxtrain.errors import DataError


def tokens(*bins):
    return "".join(f"<loc_{x}>" for x in bins)


def test_regions_equal_those_of_transformers():
    pytest.importorskip("torch")
    module = pytest.importorskip("transformers.models.florence2.processing_florence2")
    theirs = module.Florence2PostProcessor({}, types.SimpleNamespace(all_special_tokens=[]))
    size = (2000, 4000)  # The middles of the bins are whole pixels, to which theirs are cut.

    def ours(text, points):
        return [(x.label, np.ravel(x.points).tolist()) for x in parse_regions(text, size, points)]

    text = f"</s><s>a car{tokens(1, 2, 3, 999)}wheel{tokens(*range(9))}door{tokens(5, 6)}</s>"
    boxes = theirs.parse_description_with_bboxes_from_text_and_spans(text, size)
    assert ours(text, 2) == [(x["cat_name"], x["bbox"]) for x in boxes] and len(boxes) == 3

    text = f"1 < 2{tokens(*range(8))} 出口{tokens(*range(10, 18))}cut{tokens(1, 2)}"
    lines = theirs.parse_ocr_from_text_and_spans(text, None, size)
    assert ours(text, 4) == [(x["text"], x["quad_box"]) for x in lines] and len(lines) == 2

    a, b = tokens(*range(6)), tokens(*range(20, 29))
    text = f"cat<poly>{a}<sep>{b}</poly><poly>{b}</poly>dog{a}<sep>{a}"
    found = theirs.parse_description_with_polygons_from_text_and_spans(text, size)
    assert ours(text, None) == [(x["cat_name"], one) for x in found for one in x["polygons"]]
    assert len(ours(text, None)) == 5


def test_spaces_other_scripts_and_missing_labels():
    box = ((0.5, 1.5), (2.5, 999.5))
    text = f"{tokens(0, 1, 2, 999)} 猫 é <loc_0> <loc_1>\n<loc_2> <loc_{'9' * 5000}> and so on"
    assert parse_regions(text) == [Region("", box), Region("猫 é", box)]


@given(
    st.lists(st.sampled_from(["<loc_7>", "<loc_", "<loc_-1>", "<sep>", "<poly>", "a", " ", ">"]))
)
def test_any_text_gives_only_whole_regions(pieces):
    for points in (2, 4, None):
        counts = [len(x.points) for x in parse_regions("".join(pieces), points=points)]
        assert all(count == points if points else count >= 3 for count in counts)
        assert 2 * sum(counts) <= pieces.count("<loc_7>")


@given(st.integers(1, 5000), st.integers(1, 5000), st.data())
def test_a_box_is_read_back_within_half_a_bin(width, height, data):
    xs, ys = (sorted(data.draw(st.integers(0, side)) for _ in "12") for side in (width, height))
    box, sides = np.array([xs[0], ys[0], xs[1], ys[1]]), np.array([width, height] * 2)
    text = write_boxes([("é", box)], (width, height))
    assert text == "é" + tokens(*np.minimum(1000 * box // sides, 999))
    [region] = parse_regions(text, (width, height))
    assert np.all(np.abs(np.ravel(region.points) - box) <= sides / 2000 + 1e-9)


def test_boxes_are_cut_to_the_picture_and_bad_ones_refused():
    assert write_boxes([("a", (-5, 0, 11, 5))], (10, 10)) == "a" + tokens(0, 0, 999, 500)
    for box in [(1, 2, 3), (5, 5, 2, 9), (0, 0, np.nan, 1)]:
        with pytest.raises(DataError, match="left, top, right, bottom"):
            write_boxes([("a", box)], (10, 10))
    with pytest.raises(DataError, match="above 0"):
        write_boxes([], (0, 10))
