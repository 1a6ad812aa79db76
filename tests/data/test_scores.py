"""The built-in scores, against their libraries called directly and against figures by hand."""

import math
import random
import shutil
import sys

import pytest

from jaxtrain.data.scores import SCORES, caption_words, require_libraries
from jaxtrain.errors import ConfigError
from jaxtrain.training.directions import known_mode


@pytest.fixture
def score(capfd):
    """Calls a score with a column that it does not know, and checks that it prints nothing."""

    def call(name, predictions, references):
        capfd.readouterr()
        found = SCORES[name](predictions, references, id=range(len(predictions)))
        assert capfd.readouterr() == ("", "")
        return found

    return call


def test_each_score_has_its_direction():
    modes = {name: known_mode(f"val/{name}/task") for name in SCORES}
    assert modes == dict.fromkeys(SCORES, "max") | {"cer": "min"}
    assert known_mode("val/number") is None and known_mode("val/final_number_error") == "min"


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jiwer", None)
    require_libraries("exact_match")
    with pytest.raises(ConfigError, match=r"cer needs jiwer.*jaxtrain\[scores\]"):
        require_libraries("cer")


def test_exact_match(score):
    references = [["a"], ["x", " b "], ["a"], ["a"], [""]]
    assert score("exact_match", [" a\n", "b", "A", "", ""], references) == [1, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("prediction", "reference", "right"),
    [
        ("9 * 2 = $18.00.", "She makes <<9*2=18>>18 in 1 day.\n#### 18", 1),
        ("#### 18\nQuestion 2: ... #### 7", "18", 1),
        ("#### Step 1\nAdd.\n#### $1,234,567 in 2 days", "1234567", 1),
        ("#### It is 18", "18", 1),
        ("18 ####", "18", 0),
        ("18 or 19", "18", 0),
        ("It is -$5", "#### $-5", 1),
        ("答案是−5", "-5", 1),
        ("-5", "5", 0),
        ("pages 10-12", "+12", 1),
        ("1,2,3", "3", 1),
        ("about .5", "0.50", 1),
        ("so...5", "5", 1),
        ("10000000000000001", "10000000000000000", 0),
        ("", "0", 0),
        ("none", "none", 0),
    ],
)
def test_final_number(score, prediction, reference, right):
    assert score("final_number", [prediction], [["#### 99", reference]]) == [right]


def sentences(seed):
    """Predictions, of which some are empty, and one to three references for each."""
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choices(["a", "cat", "dog", "sits", "on"], k=rng.randint(3, 12)))

    references = [[sentence() for _ in range(rng.randint(1, 3))] for _ in range(30)]
    return [rng.choice(["", sentence(), x[-1], f"{x[0]} too"]) for x in references], references


def test_cer(score):
    jiwer = pytest.importorskip("jiwer")
    predictions, references = sentences(0)
    firsts = ["", *(x[0] for x in references[1:])]
    assert score("cer", predictions, [[x] for x in firsts]) == jiwer.cer(firsts, predictions)
    assert score("cer", ["kitten", ""], [["dog", "sitting"], ["ab"]]) == (3 + 2) / (7 + 2)
    assert score("cer", ["", "ab"], [[""], [""]]) == jiwer.cer(["", ""], ["", "ab"])


def test_bleu_with_uneven_references(score):
    sacrebleu = pytest.importorskip("sacrebleu")
    predictions, references = sentences(1)
    # A repeated reference changes neither the clipped counts nor the closest length.
    streams = [[x[place % len(x)] for x in references] for place in range(3)]
    wanted = sacrebleu.corpus_bleu(predictions, streams).score
    assert score("bleu", predictions, references) == wanted and 10 < wanted < 90
    assert score("bleu", [""] * 30, references) == 0


@pytest.mark.parametrize(
    ("prediction", "reference", "tokenizer"),
    [
        ("一只猫坐在桌子上", "一只猫坐在垫子上", "zh"),
        ("猫がここにいます", "猫がここにいる", "char"),
    ],
)
def test_bleu_splits_scripts_without_spaces(score, prediction, reference, tokenizer):
    sacrebleu = pytest.importorskip("sacrebleu")
    wanted = sacrebleu.corpus_bleu([prediction], [[reference]], tokenize=tokenizer).score
    assert score("bleu", [prediction], [[reference]]) == wanted > 30


def test_cider(score):
    library = pytest.importorskip("pycocoevalcap.cider.cider")
    predictions, references = sentences(2)
    written = {number: [x] for number, x in enumerate(predictions)}
    wanted = library.Cider().compute_score(dict(enumerate(references)), written)[0]
    assert score("cider", [f"{x.title()}." for x in predictions], references) == wanted > 1
    assert score("cider", ["", "?"], [["a cat"], ["a dog"]]) == 0
    assert score("cider", ["a cat"], [["..."]]) == 0


CAPTIONS = {
    "A man's T-shirt isn't red, it's blue.": "a man 's t-shirt is n't red it 's blue",
    'The dogs\' sign says "Stop!" at 10:30...': "the dogs sign says stop at 10:30",
    "Black & white; 1,000 cats -- 3.5 % and/or $5": "black & white 1,000 cats 3.5 % and/or $ 5",
    "A café at 5 o'clock,by a 'big' tree": "a café at 5 o'clock by a big tree",
}


def test_caption_words():
    pytest.importorskip("regex")
    assert [" ".join(caption_words(text)) for text in CAPTIONS] == list(CAPTIONS.values())
    assert caption_words("两只cat。 बिल्ली") == ["两", "只", "cat", "बिल्ली"]


@pytest.mark.skipif(not shutil.which("java"), reason="COCO's tokenizer needs Java")
def test_the_words_above_are_those_of_cocos_tokenizer():
    library = pytest.importorskip("pycocoevalcap.tokenizer.ptbtokenizer")
    found = library.PTBTokenizer().tokenize({0: [{"caption": text} for text in CAPTIONS]})
    assert found[0] == list(CAPTIONS.values())


def written(boxes):
    return "".join(label + "".join(f"<loc_{x}>" for x in box) for label, box in boxes)


@pytest.mark.parametrize("seed", range(5))
def test_map_equals_cocos_summary(score, seed):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{x}") for x in ("coco", "cocoeval"))
    rng, labels = random.Random(seed), ["cat", "a dog", "猫", "unknown"]

    def box():
        left, top = rng.randrange(20, 500), rng.randrange(20, 500)
        return left, top, left + rng.randrange(50, 400), top + rng.randrange(50, 400)

    def annotations(pictures):  # In pixels, of pictures that differ in shape.
        for picture, boxes in enumerate(pictures):
            for label, (x1, y1, x2, y2) in boxes:
                bbox = [(x1 + 0.5) * 2, (y1 + 0.5) * (picture + 1), (x2 - x1) * 2]
                bbox.append((y2 - y1) * (picture + 1))
                yield {"image_id": picture, "category_id": labels.index(label), "bbox": bbox}

    wanted = [[(rng.choice(labels[:3]), box()) for _ in range(rng.randrange(4))] for _ in range(20)]
    found = [
        [(label, [x + rng.randint(-20, 20) for x in one]) for label, one in boxes]
        + [(rng.choice(labels), box()) for _ in range(rng.randrange(3))]
        for boxes in wanted
    ]
    found[:4] = [[]] * 4
    truth = coco.COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(20)],
        "categories": [{"id": number} for number in range(4)],
        "annotations": [
            x | {"id": number, "iscrowd": 0, "area": x["bbox"][2] * x["bbox"][3]}
            for number, x in enumerate(annotations(wanted), 1)
        ],
    }
    truth.createIndex()
    results = truth.loadRes([x | {"score": 1} for x in annotations(found)])
    evaluation = cocoeval.COCOeval(truth, results, "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()

    predictions = [written(x) + rng.choice(["", "cat<loc_1><loc_2>", "<loc_"]) for x in found]
    ours = [score(name, predictions, [[written(x)] for x in wanted]) for name in ("map", "map50")]
    assert ours == pytest.approx(evaluation.stats[:2]) and 0 < ours[0] < ours[1] < 1


def test_map_by_hand(score):
    pytest.importorskip("pycocotools")
    cat, swapped, most = (
        written([("cat", box)]) for box in [(0, 0, 100, 100), (100, 0, 0, 100), (0, 0, 100, 72)]
    )
    assert score("map", [most], [[cat]]) == pytest.approx(0.5)  # It passes 0.5 to 0.7.
    assert score("map", [swapped + cat], [[cat]]) == pytest.approx(0.5)
    assert score("map", [cat, ""], [["", most, cat], [cat, ""]]) == pytest.approx(1)
    assert score("map", ["", "no<loc_1>"], [[cat], [cat]]) == 0
    assert math.isnan(score("map", [cat], [["nothing"]]))
