"""A comparison as text for a terminal."""

import pandas as pd

from daer_core.errors import DaerError
from daer_core.evaluation.comparison import MethodSummary
from daer_core.formats.score_tables import normalize_method_name
from daer_core.report.result_table import (
    format_estimate,
    format_interval,
    format_number,
    format_percent,
)

_DIGITS = 4


def format_comparison(summary: dict[str, MethodSummary], against: str | None) -> str:
    """Format `summary`, with differences from `against`, or else the best method but the oracle."""
    ranked = sorted(summary, key=lambda name: (summary[name]["amae"], name))
    best = min(ranked, key=lambda name: name == "oracle")
    reference = normalize_method_name(against) if against else best
    if reference not in summary:
        raise DaerError(f"--against {against}: the methods are {', '.join(ranked)}")

    rows = {}
    for name in ranked:
        method = summary[name]
        rows[name] = {
            "AMAE": format_number(method["amae"], _DIGITS),
            "SE": format_number(method["se"], _DIGITS),
            "95% interval": format_interval(method["interval"], _DIGITS),
            "over oracle": format_number(method["excess"]["value"], _DIGITS),
        }
        if versus := method["versus"].get(reference):
            rows[name][f"minus {reference}"] = format_estimate(versus["difference"], _DIGITS)
        for target, share in method["rejected"].items():
            rows[name][f"rejected for {target}"] = format_percent(share)
    text = pd.DataFrame.from_dict(rows, orient="index").loc[ranked].fillna("").to_string()
    if any(method["rejected"] and method["runs"] > 1 for method in summary.values()):
        text += "\nRejected shares are per run, as in the paper: each run has its own threshold."
    by_class = pd.DataFrame({name: summary[name]["by_class"] for name in ranked}).T
    if not by_class.empty:
        text += "\n\nAMAE by class\n" + by_class.to_string(
            float_format=lambda v: format_number(v, _DIGITS)
        )
    return text
