"""What the text of a choice means, in any spelling."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from daer_core.formats.tables import normalize_name


@dataclass(frozen=True)
class Vocabulary:
    """The choices that a task accepts, by which a reader finds the field that holds them.

    Attributes:
        column: The choice's column in a plain table, and its control's name in Label Studio.
        description: What a choice is, as in "which is not <description>".
        is_name: Whether a text names a choice.
        is_number: Whether a text is a choice's number.
        control_names: Other usual names of the control, normalized.
    """

    column: str = "choice"
    description: str = "a choice"
    is_name: Callable[[str], bool] = lambda text: False
    is_number: Callable[[str], bool] = lambda text: False
    control_names: tuple[str, ...] = ()


NO_VOCABULARY = Vocabulary()


def is_not_visible(text: str, field: str = "") -> bool:
    """Whether `text` says so itself, or answers a yes-or-no `field` to that effect.

    >>> is_not_visible("Not-visible"), is_not_visible("no", "is_visible"), is_not_visible("no")
    (True, True, False)
    """
    value, name = normalize_name(text), normalize_name(field)
    if name.startswith("notvisible"):
        return is_checked(text) or value == "notvisible"
    if name in {"visible", "isvisible", "visibility"} and value in {"no", "false"}:
        return True
    return value == "notvisible"


def is_none_of_the_above(text: str) -> bool:
    return normalize_name(text) in {"none", "noneoftheabove", "noneofthese"}


def is_checked(text: str) -> bool:
    return text.lower() in {"true", "on", "yes", "1"}


def is_comment_field(field: str) -> bool:
    return bool(re.search("comment|feedback|remark|notes?$", normalize_name(field)))
