"""From submissions, as a labelling tool recorded them, to rows of answers.

The field that holds the answer is chosen once for the whole file. Content that daer does not
understand is skipped with a reason. It is never read as empty.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from daer_core.errors import DaerError
from daer_core.formats import answers, choices
from daer_core.formats.choices import Vocabulary
from daer_core.formats.tables import normalize_name

# A JSON object of a tool's export.
Record = dict[str, Any]
_USUAL_CONTROL_NAMES = {"choice", "choices", "category", "label"}


@dataclass
class Click:
    # The columns of `Answers.rows` that locate the click; empty if `error` is set.
    position: Mapping[str, float | bool]
    label: str = ""
    error: str = ""
    is_visible: bool = True


@dataclass
class Submission:
    """One person's work on one annotation task, before it is interpreted."""

    row: int
    # The columns of `Answers.rows` that identify the submission, such as `answer`.
    provenance: Mapping[str, str]
    # Set if the tool itself has decided the outcome: rejected, pending or cancelled.
    state: str = ""
    reason: str = ""
    clicks: list[Click] = dataclasses.field(default_factory=list)
    # The selected options of each choice control, by field name.
    choices: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # Bare text by field name, where the format does not say whether it is a choice or data.
    texts: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # The type of each control that daer does not read, by field name.
    unsupported: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def values(self) -> dict[str, list[str]]:
        return self.texts | self.choices


def clean_text(value: object) -> str:
    # JSON can encode a lone surrogate, which no file or table can hold.
    return "" if value is None else str(value).encode(errors="replace").decode().strip()


@dataclass(frozen=True)
class FieldHints:
    """What a flat export reveals about fields that came from the imported data."""

    certain_data: Set[str] = frozenset()
    probable_data: Set[str] = frozenset()
    # Whether the format itself declares a field for the answer, even if every cell is blank.
    has_answer_field: bool = False


def _find_choice_field(
    path: Path, submissions: Sequence[Submission], hints: FieldHints, vocabulary: Vocabulary
) -> str:
    """The one field that holds choices of `vocabulary`, else the one choice control, else ""."""
    values: dict[str, list[str]] = defaultdict(list)
    for submission in submissions:
        for field, options in submission.values.items():
            if not choices.is_comment_field(field):
                values[field] += [o for o in options if not _is_abstention(o, field)]
    controls = {field for submission in submissions for field in submission.choices}
    usual_names = _USUAL_CONTROL_NAMES | {vocabulary.column, *vocabulary.control_names}
    declared = [
        field
        for field, options in values.items()
        if options and (field in controls or normalize_name(field) in usual_names)
    ]

    def find_holders(is_class: Callable[[str], bool]) -> list[str]:
        # A caption that happens to read "indoor" once does not make its field the answer.
        return [
            field
            for field, options in values.items()
            if sum(map(is_class, options)) > (0 if field in declared else len(options) / 2)
        ]

    candidates = (
        find_holders(vocabulary.is_name)
        or [field for field in declared if normalize_name(field) == vocabulary.column]
        or [field for field in find_holders(vocabulary.is_number) if field in declared]
        or declared
    )
    for data_fields in (hints.certain_data, hints.probable_data):
        candidates = [field for field in candidates if field not in data_fields] or candidates
    if len(candidates) > 1:
        raise DaerError(
            f"{path}: the fields {' and '.join(map(repr, candidates))} could each hold the answer; "
            "keep one of them, or, if one is imported data, use Label Studio's full JSON export"
        )
    if candidates and candidates[0] in hints.certain_data:
        raise DaerError(
            f"{path}: the field {candidates[0]!r} holds imported data, which this format does not "
            "distinguish from answers; use Label Studio's full JSON export"
        )
    return candidates[0] if candidates else ""


def _find_constant_fields(submissions: Sequence[Submission]) -> set[str]:
    """Text fields that every submission fills in, as imported data and hidden inputs do."""
    counts = Counter(field for submission in submissions for field in submission.texts)
    return {field for field, count in counts.items() if count == len(submissions)}


def _is_abstention(option: str, field: str) -> bool:
    return (
        choices.is_not_visible(option, field)
        or choices.is_none_of_the_above(option)
        or normalize_name(option) == "visible"
    )


@dataclass(frozen=True)
class SeedTypes:
    """The types of seed that the caller accepts."""

    clicks: bool
    classes: bool
    vocabulary: Vocabulary


@dataclass(frozen=True)
class _Fields:
    reads_clicks: bool
    choice_field: str
    # Without this, any choice is passed on as it was written.
    required_vocabulary: Vocabulary | None
    has_answer_field: bool
    # Text fields that are no part of an answer.
    data_fields: Set[str]
    constant_fields: Set[str]


def interpret_submissions(
    path: Path, submissions: Sequence[Submission], expected: SeedTypes, hints: FieldHints
) -> pd.DataFrame:
    """One or more rows for each submission, in the form that `answers.build_answers` takes.

    Args:
        path: The file, for error messages.
        submissions: All of the file's submissions.
        expected: The types of seed that the caller accepts.
        hints: Which fields hold imported data.
    """
    fields = _assign_fields(path, [s for s in submissions if not s.state], expected, hints)
    marks = [
        {"row": submission.row, **submission.provenance, **mark}
        for submission in submissions
        for mark in _interpret_submission(submission, fields)
    ]
    return pd.DataFrame(marks) if marks else pd.DataFrame({"row": pd.Series(dtype="int64")})


def _assign_fields(
    path: Path, submissions: Sequence[Submission], expected: SeedTypes, hints: FieldHints
) -> _Fields:
    has_clicks = any(submission.clicks for submission in submissions)
    choice_field = ""
    if not expected.clicks or (expected.classes and not has_clicks):
        choice_field = _find_choice_field(path, submissions, hints, expected.vocabulary)
    has_choices = any(submission.choices for submission in submissions)
    has_answer_field = bool(hints.has_answer_field or has_clicks or has_choices or choice_field)
    # A control overwrites imported data of the same name, and takes its position in the record.
    probable_data = {name for name in hints.probable_data if normalize_name(name) != "visibility"}
    return _Fields(
        # A task that takes classes refuses a file of clicks, which is in the wrong inbox.
        reads_clicks=has_clicks and not choice_field,
        choice_field=choice_field,
        required_vocabulary=expected.vocabulary
        if expected.classes and not expected.clicks
        else None,
        has_answer_field=has_answer_field,
        data_fields=(probable_data | set(hints.certain_data)) - {choice_field},
        constant_fields=_find_constant_fields(submissions) if has_answer_field else set(),
    )


def _interpret_submission(submission: Submission, fields: _Fields) -> list[Record]:
    labels = dict.fromkeys(click.label for click in submission.clicks) or {"": None}

    def mark_each_label(state: str, reason: str = "") -> list[Record]:
        return [{"state": state, "reason": reason, "label": label} for label in labels]

    if submission.state:
        return mark_each_label(submission.state, submission.reason)
    values = {
        field: options
        for field, options in submission.values.items()
        if field in submission.choices or field not in fields.data_fields
    }
    visibility = [True] * len(submission.clicks)
    for field, options in values.items():
        is_hidden = [choices.is_not_visible(option, field) for option in options]
        if not any(is_hidden) or choices.is_comment_field(field):
            continue
        # A flat export lists per-region choices in the order of the regions, without their ids.
        is_per_region = field in submission.texts and len(options) > 1
        if is_per_region and len(options) == len(visibility):
            visibility = [v and not hidden for v, hidden in zip(visibility, is_hidden, strict=True)]
        elif len(labels) > 1 or (is_per_region and submission.clicks):
            reason = f"the field {field!r} does not say which click is not visible"
            return mark_each_label(answers.SKIPPED, reason)
        else:
            return mark_each_label(answers.NOT_VISIBLE)

    if fields.reads_clicks and submission.clicks:
        return list(_interpret_clicks(submission, visibility))
    if options := values.get(fields.choice_field, []):
        return [_interpret_choice(options, fields)]
    return mark_each_label(*_explain_missing_seed(submission, values, fields))


def _interpret_clicks(submission: Submission, visibility: Sequence[bool]) -> Iterator[Record]:
    for click, is_visible in zip(submission.clicks, visibility, strict=True):
        if choices.is_not_visible(click.label):
            yield {"state": answers.NOT_VISIBLE}
        elif not (is_visible and click.is_visible):
            yield {"state": answers.NOT_VISIBLE, "label": click.label}
        elif click.error:
            yield {"state": answers.SKIPPED, "label": click.label, "reason": click.error}
        else:
            yield {"state": answers.SEED, "label": click.label, **click.position}


def _interpret_choice(options: Sequence[str], fields: _Fields) -> Record:
    choice = "; ".join(options)
    description = f"the field {fields.choice_field!r} has {choice[:120]!r}"
    if all(map(choices.is_none_of_the_above, options)):
        return {"state": answers.EMPTY, "reason": description}
    if any(map(choices.is_none_of_the_above, options)):
        return {"state": answers.SKIPPED, "reason": f"{description}, which contradicts itself"}
    vocabulary = fields.required_vocabulary
    if vocabulary and not (vocabulary.is_name(choice) or vocabulary.is_number(choice)):
        return {
            "state": answers.SKIPPED,
            "reason": f"{description}, which is not {vocabulary.description}",
        }
    return {"state": answers.SEED, "choice": choice}


def _explain_missing_seed(
    submission: Submission, values: dict[str, list[str]], fields: _Fields
) -> tuple[str, str]:
    """The state and reason of a submission without a seed. Free text is never quoted."""
    unread = {field: f"a {type_name}" for field, type_name in submission.unsupported.items()}
    notes = []
    for field, options in values.items():
        if choices.is_comment_field(field):
            unread[field] = "a comment"
        elif all(map(choices.is_none_of_the_above, options)):
            notes.append(f"the field {field!r} has {options[0]!r}")
        elif [normalize_name(option) for option in options] == ["visible"]:
            notes.append(f"the field {field!r} has 'visible', with no seed")
        elif field in submission.choices:
            unread[field] = f"the choice {'; '.join(options)[:120]!r}"
        elif field not in fields.constant_fields:
            unread[field] = "text"

    descriptions = [f"the field {field!r} has {content}" for field, content in unread.items()]
    if submission.clicks:
        descriptions.append("the submission has a click")
    elif not unread or (fields.has_answer_field and all(map(choices.is_comment_field, unread))):
        return answers.EMPTY, "; ".join(notes + descriptions)
    return answers.SKIPPED, f"{'; '.join(descriptions)}, which daer does not read as a seed"
