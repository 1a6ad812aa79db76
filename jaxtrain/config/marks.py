"""What is true of a config key besides its type. The schema puts these marks on its fields."""

import enum


class Mark(enum.Enum):
    """How a key is read, merged and resumed."""

    PATH = "a path: it stays text as it is spelled, and is stored as an absolute one"
    PATH_OR_HUB_NAME = "a path if something has that name here, or else a model on the hub"
    AS_SPELLED = "a number given here is text"
    SCHEDULE = "a mapping given here is one value, which replaces an earlier one whole"
    FIXED = "a resume cannot change it"
    DERIVED = "null means that the run works it out, and a resume keeps what it did"
    NOT_INHERITED = "it says how a model is trained, so `model.pretrained` does not bring it"


class Topic(enum.StrEnum):
    """A group of keys that only some recipes read. A `Recipe` names its own in `reads`."""

    LANGUAGE = "language"
    TOKENIZER = "tokenizer"
    PREFERENCE = "preference"
    REWARD = "reward"
    VISION = "vision"
    DENOISING = "denoising"
    PICTURES = "pictures"
    LATENTS = "latents"
