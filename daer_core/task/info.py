"""What tables and figures say about a task. Importing this module is cheap."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypedDict


@dataclass(frozen=True)
class PaperResults:
    """The paper's figures for a task, shown beside the measured ones.

    Attributes:
        table: The number of the paper's table.
        amae: The AMAE of each method.
        rejected_shares: The paper's Table 3, by target MAE and method.
    """

    table: int | None = None
    amae: Mapping[str, float] = field(default_factory=dict)
    rejected_shares: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskInfo:
    """A task's title and the scale of its loss.

    Attributes:
        title: The heading in tables and the report.
        loss_unit: The unit of the loss, such as "degrees".
        max_loss: The largest possible loss.
        baselines: Display names by baseline. With None, every statistic of the response is one.
        gold_baselines: The baselines that read gold, and so cannot score a batch.
        paper: The published figures, if there are any.
    """

    title: str
    loss_unit: str
    max_loss: float
    baselines: Mapping[str, str] | None = None
    gold_baselines: tuple[str, ...] = ()
    paper: PaperResults = field(default_factory=PaperResults)


class TaskDescription(TypedDict):
    """A `TaskInfo` and its `PaperResults` as JSON values, with every baseline listed."""

    title: str
    unit: str
    baselines: Mapping[str, str]
    gold_baselines: list[str]
    paper_table: int | None
    published_amae: Mapping[str, float]
    published_rejections: Mapping[str, Mapping[str, float]]
