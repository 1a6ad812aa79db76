"""Florence-2's task tags, such as `<OD>`: the sentence that each stands for, and its answers."""

from typing import NamedTuple

from jaxtrain.errors import DataError


class TaskTag(NamedTuple):
    """A kind of question about a picture.

    Attributes:
        sentence: what the model reads. The rest of the prompt takes the place of any `{}`.
        score: the usual one for its answers.
        points: of each region in an answer: 2 for boxes, 4 for quadrilaterals, None for polygons.
    """

    sentence: str
    score: str | None = None
    points: int | None = 2


# The sentences are those that the published model was trained on.
TAGS = {
    "<OCR>": TaskTag("What is the text in the image?", "cer"),
    "<OCR_WITH_REGION>": TaskTag("What is the text in the image, with regions?", points=4),
    "<CAPTION>": TaskTag("What does the image describe?", "cider"),
    "<DETAILED_CAPTION>": TaskTag("Describe in detail what is shown in the image.", "cider"),
    "<MORE_DETAILED_CAPTION>": TaskTag(
        "Describe with a paragraph what is shown in the image.", "cider"
    ),
    "<OD>": TaskTag("Locate the objects with category name in the image.", "map"),
    "<DENSE_REGION_CAPTION>": TaskTag(
        "Locate the objects in the image, with their descriptions.", "map"
    ),
    "<REGION_PROPOSAL>": TaskTag("Locate the region proposals in the image.", "map"),
    "<CAPTION_TO_PHRASE_GROUNDING>": TaskTag("Locate the phrases in the caption: {}", "map"),
    "<REFERRING_EXPRESSION_SEGMENTATION>": TaskTag("Locate {} in the image with mask", points=None),
    "<REGION_TO_SEGMENTATION>": TaskTag("What is the polygon mask of region {}", points=None),
    "<OPEN_VOCABULARY_DETECTION>": TaskTag("Locate {} in the image.", "map"),
    "<REGION_TO_CATEGORY>": TaskTag("What is the region {}?"),
    "<REGION_TO_DESCRIPTION>": TaskTag("What does the region {} describe?", "cider"),
    "<REGION_TO_OCR>": TaskTag("What text is in the region {}?", "cer"),
}
PLAIN = TaskTag("{}")
"""A prompt with no tag."""


def tag_in(prompt: str) -> str:
    """The prompt's tag, or ""."""
    return next((tag for tag in TAGS if tag in prompt), "")


def asked_for(prompt: str) -> TaskTag:
    """What the prompt asks for."""
    return TAGS.get(tag_in(prompt), PLAIN)


def as_sentence(prompt: str) -> str:
    """The prompt with its tag as a sentence.

    >>> as_sentence("<OPEN_VOCABULARY_DETECTION>a cat"), as_sentence("Why?")
    ('Locate a cat in the image.', 'Why?')
    """
    if not (tag := tag_in(prompt)):
        return prompt
    rest, sentence = prompt.replace(tag, "").strip(), TAGS[tag].sentence
    if rest and "{}" not in sentence:
        raise DataError(f"the prompt {prompt!r:.80} has more than {tag}, which must stand alone.")
    return sentence.format(rest)
