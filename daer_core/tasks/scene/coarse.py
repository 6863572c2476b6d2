"""The seed of a scene: three flags, of which at least one is set."""

import re

from daer_core.formats.choices import Vocabulary
from daer_core.formats.tables import normalize_name

FLAGS = ["indoor", "outdoor, natural", "outdoor, man-made"]
_WORDS = ["indoor", "natural", "man-made"]
SEED_COUNT = 7
# In the paper's numbering: 4 x indoor + 2 x natural + man-made - 1.
PATTERNS = [[(seed + 1) >> shift & 1 for shift in (2, 1, 0)] for seed in range(SEED_COUNT)]
NAMES = [
    " + ".join(word for word, flag in zip(_WORDS, pattern, strict=True) if flag)
    for pattern in PATTERNS
]
_FLAG = r"indoors?|(?:outdoors?)?(?:natural|manmade)"
_CLASS_NAME = re.compile(rf"(?:{_FLAG})(?:(?:and)?(?:{_FLAG}))*")
_CLASS_NUMBER = re.compile(r"[0-6]([.,]0*)?")


def is_class_name(text: str) -> bool:
    """Whether `text` names one or more of a scene's flags.

    >>> is_class_name("Indoor + outdoor, man-made"), is_class_name("outdoor")
    (True, False)
    """
    return bool(_CLASS_NAME.fullmatch(normalize_name(text)))


def is_class_number(text: str) -> bool:
    return bool(_CLASS_NUMBER.fullmatch(text.strip()))


VOCABULARY = Vocabulary("coarse", "a coarse class", is_class_name, is_class_number, ("scene",))


def parse_coarse_class(text: str) -> int | None:
    """The seed that a text names, by its flags in any order and spelling, or by its number.

    >>> [parse_coarse_class(text) for text in ("Outdoor, man-made; natural", "indoor", "outdoor")]
    [2, 3, None]
    """
    if is_class_number(text):
        return int(text.strip()[0])
    if not is_class_name(text):
        return None
    key = normalize_name(text)
    return PATTERNS.index([int(normalize_name(word) in key) for word in _WORDS])
