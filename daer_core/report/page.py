"""The report: one HTML page that makes no network request."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jinja2
import pandas as pd

from daer_core.evaluation.comparison import EstimateJson
from daer_core.params import PLANNING_METHOD
from daer_core.report.curves import LineStyle, assign_line_styles
from daer_core.report.findings import CURVE_COVERAGES, Findings
from daer_core.report.policies import describe_policies
from daer_core.report.result_table import ResultTable
from daer_core.report.tables import build_tables
from daer_core.requery.summary import PlanSummary
from daer_core.seeds.markers import MARKERS, SeedRole
from daer_core.seeds.panel import PanelJson

# These keep the page small. Older plans are only counted, and further rows are in the CSV files.
_MAX_PLAN_COUNT, _MAX_ROW_COUNT = 200, 400
# The headline counts reviews for this many seeds.
_HEADLINE_SEED_COUNT = 1000


@dataclass(frozen=True)
class TaskSection:
    """One task's part of the page.

    Attributes:
        findings: The results of its study.
        galleries: The panels of each figure, by its name.
        policies_svg: The figure of error against paid answers.
        plans: A summary of each batch's plan, oldest first.
        worst_panels: The panels of a plan's worst seeds, by batch.
        params_yaml: The task's parameters.
        overview: Sentences on its spending, harm and audits.
        timeline: Its spending by date.
    """

    findings: Findings
    galleries: Mapping[str, Sequence[PanelJson]]
    policies_svg: str
    plans: Sequence[PlanSummary]
    worst_panels: Mapping[str, Sequence[PanelJson]]
    params_yaml: str
    overview: Sequence[str]
    timeline: pd.DataFrame

    @property
    def timeline_table(self) -> ResultTable:
        rows = self.timeline[::-1].round(2).astype("str").fillna("").to_dict("records")
        texts = [{str(k).replace("_", " ").capitalize(): v for k, v in row.items()} for row in rows]
        note = "Errors are expected, for the questions that were first answered on that date."
        return ResultTable("timeline", "By date", texts, [], [note])

    @property
    def recent_plans(self) -> Sequence[PlanSummary]:
        return self.plans[::-1][:_MAX_PLAN_COUNT]

    @property
    def policies_url(self) -> str:
        """As an image, the figure's text and ids stay apart from the page's."""
        return "data:image/svg+xml;base64," + base64.b64encode(self.policies_svg.encode()).decode()

    @property
    def policy_sentences(self) -> list[str]:
        return describe_policies(self.findings["policies"], self.findings["unit"])

    @property
    def tables(self) -> list[ResultTable]:
        return list(build_tables([self.findings]))

    @property
    def headline(self) -> "_Headline":
        return _build_headline(self.findings)

    @property
    def chart(self) -> Mapping[str, object]:
        chart = _build_chart(self.findings)
        # `asdict` would copy every number.
        lines = [vars(line) | {"style": vars(line.style)} for line in chart.lines]
        return vars(chart) | {"lines": lines}


@dataclass(frozen=True)
class _Headline:
    """The best method that needs no gold, against the best such baseline, at the middle target."""

    best_label: str
    baseline_label: str
    excluded_labels: list[str]
    target: float
    review_count: int
    baseline_review_count: int
    amae_ratio: EstimateJson | None


@dataclass(frozen=True)
class _ChartLine:
    name: str
    label: str
    style: LineStyle
    curve: list[float | None]
    curve_se: list[float | None]
    thresholds: list[float | None]


@dataclass(frozen=True)
class _Chart:
    """What page.js reads."""

    coverages: list[float | None]
    lines: list[_ChartLine]
    unit: str
    mean_error: float
    planning_method: str = PLANNING_METHOD


def render_page(
    sections: Sequence[TaskSection], version: str, preset: str, random_seed: int
) -> str:
    """Return the page's HTML.

    Args:
        sections: One for each task.
        version: That of daer.
        preset: The name of the workspace's preset.
        random_seed: The workspace's.
    """
    environment = jinja2.Environment(
        # Files in `<module>_files` are part of the module's fingerprint.
        loader=jinja2.PackageLoader("daer_core.report", "page_files"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        sections=sections,
        version=version,
        preset=preset,
        random_seed=random_seed,
        gold_colour=MARKERS[SeedRole.GOLD].colour,
        seed_colour=MARKERS[SeedRole.GIVEN].colour,
        max_row_count=_MAX_ROW_COUNT,
        headline_seed_count=_HEADLINE_SEED_COUNT,
    )


def _build_headline(findings: Findings) -> _Headline:
    index, excluded = len(findings["targets"]) // 2, [*findings["gold_baselines"], "oracle"]
    methods = {name: method for name, method in findings["methods"].items() if name not in excluded}
    shares = {name: method["rejected_shares"][index] for name, method in methods.items()}
    best, *others = sorted(methods, key=lambda name: methods[name]["amae"])
    baselines = [name for name in others if name in (*findings["baselines"], "random")]
    baseline = min(baselines or [best, *others], key=lambda name: shares[name])
    versus = methods[best]["versus"].get(baseline)
    return _Headline(
        best_label=findings["labels"][best],
        baseline_label=findings["labels"][baseline],
        excluded_labels=[findings["labels"][name] for name in excluded],
        target=findings["targets"][index],
        review_count=round(_HEADLINE_SEED_COUNT * shares[best]),
        baseline_review_count=round(_HEADLINE_SEED_COUNT * shares[baseline]),
        amae_ratio=versus["ratio"] if versus else None,
    )


def _build_chart(findings: Findings) -> _Chart:
    lines = []
    for name, style in assign_line_styles(findings).items():
        method = findings["methods"][name]
        series = map(_round_values, (method["curve"], method["curve_se"], method["thresholds"]))
        lines.append(_ChartLine(name, findings["labels"][name], style, *series))
    coverages = _round_values(CURVE_COVERAGES.tolist())
    return _Chart(coverages, lines, findings["unit"], findings["mean_error"])


def _round_values(values: list[float]) -> list[float | None]:
    return [float(f"{value:.4g}") if math.isfinite(value) else None for value in values]
