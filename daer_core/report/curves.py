"""Each method's curve of MAE against coverage, as the CSV file, the figure and the page show it."""

from dataclasses import dataclass
from itertools import cycle

import pandas as pd

from daer_core.params import PLANNING_METHOD
from daer_core.report.findings import ABLATIONS, CURVE_COVERAGES, Findings

# Selects the whole percentages of `CURVE_COVERAGES`, which is all that files need.
WHOLE_PERCENTAGES = slice(9, None, 10)


@dataclass(frozen=True)
class LineStyle:
    colour: str
    width: float = 1.3
    dashes: tuple[float, ...] = ()


# Okabe and Ito's colours, which colour-blind readers can tell apart.
_FIXED_STYLES = {
    PLANNING_METHOD: LineStyle("#0072b2", 2.6),
    "daer": LineStyle("#d55e00", 2),
    "oracle": LineStyle("#777777", dashes=(1, 2)),
    "random": LineStyle("#777777", dashes=(6, 3)),
}
_COLOURS = ("#009e73", "#e69f00", "#cc79a7", "#56b4e9")
_DASHES = ((), (4, 2), (5, 2, 1, 2))


def assign_line_styles(findings: Findings) -> dict[str, LineStyle]:
    """Return a style for each method of `findings` that is plotted: all but the ablations."""
    pairs = zip(cycle(_COLOURS), cycle(_DASHES), strict=False)
    unused_styles = (LineStyle(colour, dashes=dashes) for colour, dashes in pairs)
    return {
        name: _FIXED_STYLES.get(name) or next(unused_styles)
        for name in findings["labels"]
        if name not in ABLATIONS
    }


def tabulate_curves(findings: Findings) -> pd.DataFrame:
    """Return a row for each 1% of coverage, with the MAE of each method of `findings`."""
    curves = {name: findings["methods"][name]["curve"] for name in findings["labels"]}
    return pd.DataFrame({"coverage": CURVE_COVERAGES, **curves})[WHOLE_PERCENTAGES]
