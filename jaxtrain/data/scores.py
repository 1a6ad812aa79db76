"""The built-in scores of generated answers. Imports no JAX.

Each is `f(predictions, references, **columns)`, with one or more right answers for each record in
`references`. It gives a number for each record, or one for all of them.
"""

import contextlib
import importlib.util
import io
import itertools
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from jaxtrain.data.images.locations import Region, parse_regions
from jaxtrain.errors import ConfigError

References = Sequence[Sequence[str]]

_LIBRARIES = {
    "cer": ["jiwer"],
    "bleu": ["sacrebleu"],
    "cider": ["pycocoevalcap", "regex"],
    "map": ["pycocotools"],
    "map50": ["pycocotools"],
}

# A hyphen after a digit or a letter, as in 10-3, is no sign.
_NUMBER = (
    r"(?:(?<![0-9A-Za-z)])[-+−])?\$?"
    r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)

# Scripts that put no space between words.
_CHINESE = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_OTHER_UNSPACED = "\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Kana, Thai to Khmer.

_CLITIC = re.compile(r"(?<=\w)(n't|'(?:s|re|ve|ll|d|m))\b")
_LETTER = r"[\w\p{M}]"


def require_libraries(name: str) -> None:
    """Raises a ConfigError if the built-in score `name` needs a library that is not installed."""
    missing = [x for x in _LIBRARIES.get(name, []) if not importlib.util.find_spec(x)]
    if missing:
        raise ConfigError(
            f"The score {name} needs {' and '.join(missing)}. Run: pip install 'jaxtrain[scores]'"
        )


def exact_match(predictions: Sequence[str], references: References, **columns: Any) -> list[float]:
    """1 for each answer that equals one of its references, and else 0. Space around is ignored."""
    return [
        float(prediction.strip() in [answer.strip() for answer in answers])
        for prediction, answers in zip(predictions, references, strict=True)
    ]


def final_number(predictions: Sequence[str], references: References, **columns: Any) -> list[float]:
    """1 for each answer whose final number equals that of one of its references, as for GSM8K.

    That is the number after `####`, or without that mark the last one. Numbers are compared by
    value, so `$1,800.00` equals `1800`. A text without a number equals nothing.
    """
    return [
        float(number is not None and number in [_final_number(answer) for answer in answers])
        for number, answers in zip(map(_final_number, predictions), references, strict=True)
    ]


def _final_number(text: str) -> Decimal | None:
    marked = re.findall(rf"####\s*\$?({_NUMBER})", text)
    found = marked[:1] or re.findall(_NUMBER, text.rpartition("####")[2])
    return Decimal(re.sub("[$,]", "", found[-1]).replace("−", "-")) if found else None


def cer(predictions: Sequence[str], references: References, **columns: Any) -> float:
    """The character error rate, by `jiwer`: all edits over all the references' characters.

    Of several references, the one that the fewest edits reach counts. The rate can exceed 1.
    """
    require_libraries("cer")
    import jiwer

    def closest(prediction: str, answers: Sequence[str]) -> str:
        def edits(answer: str) -> int:
            found = jiwer.process_characters(answer, prediction)
            return found.substitutions + found.deletions + found.insertions

        return min(answers, key=edits) if len(answers) > 1 else answers[0]

    chosen = [closest(*record) for record in zip(predictions, references, strict=True)]
    return float(jiwer.cer(chosen, list(predictions)))


def bleu(predictions: Sequence[str], references: References, **columns: Any) -> float:
    """Corpus BLEU from 0 to 100, by `sacrebleu`. Records may differ in their number of references.

    The tokenizer is sacrebleu's default, `13a`. If most references have Chinese characters it is
    `zh`; if most have Japanese kana, Thai, Lao, Burmese or Khmer, it is `char`.
    """
    require_libraries("bleu")
    from sacrebleu.metrics import BLEU

    metric = BLEU(tokenize=_bleu_tokenizer(references), force=True)
    streams: list[Any] = list(itertools.zip_longest(*references))  # None is a missing reference.
    return float(metric.corpus_score(list(predictions), streams).score)


def _bleu_tokenizer(references: References) -> str:
    texts = [answer for answers in references for answer in answers]
    for tokenizer, script in (("char", _OTHER_UNSPACED), ("zh", _CHINESE)):
        if sum(bool(re.search(f"[{script}]", text)) for text in texts) > len(texts) / 2:
            return tokenizer
    return "13a"


def cider(predictions: Sequence[str], references: References, **columns: Any) -> float:
    """CIDEr-D, by `pycocoevalcap`, on the words of `caption_words`. Papers give 100 times this.

    N-grams are weighted by how rare they are in these references, so one record alone scores 0.
    """
    require_libraries("cider")
    from pycocoevalcap.cider.cider import Cider

    wanted = [[" ".join(caption_words(answer)) for answer in answers] for answers in references]
    written = [[" ".join(caption_words(prediction))] for prediction in predictions]
    if not any(map(any, wanted)):  # The library fails without a single word.
        return 0.0
    return float(Cider().compute_score(dict(enumerate(wanted)), dict(enumerate(written)))[0])


def caption_words(text: str) -> list[str]:
    """Lower-case words without punctuation, as COCO's Penn Treebank tokenizer gives, without Java.

    `'s` and `n't` are words of their own; `t-shirt` and `3.5` stay whole. In a script without
    spaces, such as Chinese, each character is a word.
    """
    import regex  # Unlike re, it knows the combining marks, such as Hindi's vowels.

    text = re.sub(f"([{_CHINESE}{_OTHER_UNSPACED}])", r" \1 ", text.lower().replace("’", "'"))
    word = rf"{_LETTER}+(?:(?:[-/'.]|(?<=\d)[,:](?=\d)){_LETTER}+)*"
    return regex.findall(
        rf"(?<= )'(?:s|re|ve|ll|d|m)\b|{word}|[&%$#@+=/]", _CLITIC.sub(r" \1", text)
    )


def mean_average_precision(
    predictions: Sequence[str], references: References, **columns: Any
) -> float:
    """COCO's mAP at IoU 0.5:0.95, by `pycocotools`, of boxes written as location tokens.

    A class is a label's exact text, and each generated box has confidence 1. As in COCO, a class
    that no reference has is left out, and 100 boxes of a class count in each picture. A box whose
    corners are swapped is a miss. Of several references, the one that scores best counts. If no
    reference has a box, the result is NaN.
    """
    require_libraries("map")
    return _score_boxes(predictions, references, slice(None))


def map50(predictions: Sequence[str], references: References, **columns: Any) -> float:
    """As `mean_average_precision`, at IoU 0.5 alone."""
    require_libraries("map50")
    return _score_boxes(predictions, references, slice(1))


def _score_boxes(predictions: Sequence[str], references: References, thresholds: slice) -> float:
    def closest(boxes: list[Region], answers: Sequence[str]) -> list[Region]:
        def agreement(wanted: list[Region]) -> float:
            return _coco_map([boxes], [wanted], thresholds) if wanted else float(not boxes)

        choices = [parse_regions(answer) for answer in answers]
        return max(choices, key=agreement) if len(choices) > 1 else choices[0]

    # IoU does not change when an axis is stretched, so the pictures' sizes are not needed.
    found = [parse_regions(prediction) for prediction in predictions]
    chosen = [closest(*record) for record in zip(found, references, strict=True)]
    return _coco_map(found, chosen, thresholds)


def _coco_map(found: list[list[Region]], wanted: list[list[Region]], thresholds: slice) -> float:
    """`found` and `wanted` have each picture's boxes. `thresholds` picks from COCO's ten IoUs."""
    from pycocotools.cocoeval import COCOeval

    labels = sorted({box.label for boxes in wanted for box in boxes})
    if not labels:
        return math.nan
    classes = {label: number for number, label in enumerate(labels)}
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_as_coco(wanted, classes), _as_coco(found, classes), "bbox")
        params = evaluation.params
        params.iouThrs = params.iouThrs[thresholds]
        params.areaRng, params.maxDets = params.areaRng[:1], [100]  # Objects of all sizes.
        evaluation.evaluate()
        evaluation.accumulate()
    return float(evaluation.eval["precision"].mean())


def _as_coco(pictures: list[list[Region]], classes: dict[str, int]) -> Any:
    from pycocotools.coco import COCO

    annotations: list[dict[str, Any]] = []
    for picture, boxes in enumerate(pictures):
        for label, ((left, top), (right, bottom)) in boxes:
            if label in classes:
                # COCO would pass over a negative area, where it must count a false box.
                width, height = max(right - left, 0), max(bottom - top, 0)
                annotations.append(
                    {
                        "id": len(annotations) + 1,  # 0 means unmatched.
                        "image_id": picture,
                        "category_id": classes[label],
                        "bbox": [left, top, width, height],
                        "area": width * height,
                        "iscrowd": 0,
                        "score": 1.0,
                    }
                )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(len(pictures))],
        "categories": [{"id": number} for number in classes.values()],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


SCORES: dict[str, Callable[..., float | list[float]]] = {
    "exact_match": exact_match,
    "final_number": final_number,
    "cer": cer,
    "bleu": bleu,
    "cider": cider,
    "map": mean_average_precision,
    "map50": map50,
}
