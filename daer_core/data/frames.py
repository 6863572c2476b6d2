"""Operations on data frames, where pandas' own are slow or change dtypes."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray
from pandas.api.types import pandas_dtype
from pyarrow import compute

_DEFAULTS: dict[str, str | float] = {"str": "", "bool": False, "int64": -1, "float64": np.nan}


def concat_nonempty(*tables: pd.DataFrame) -> pd.DataFrame:
    """Concatenate tables. Empty ones are left out, since they would change the dtypes."""
    first, *others = [table for table in tables if len(table)] or tables[-1:]
    return (pd.concat([first, *others]) if others else first).reset_index(drop=True)


def is_in(
    values: "pd.Series[str] | pd.Index[str]", allowed: "pd.Series[str] | pd.Index[str]"
) -> NDArray[np.bool_]:
    """Like `Series.isin`, which converts each allowed string in Python."""
    if not (len(values) and len(allowed)):
        return np.zeros(len(values), bool)
    needles, haystack = (pa.array(column, pa.large_string()) for column in (values, allowed))
    return np.asarray(compute.is_in(needles, value_set=haystack), bool)


def conform_columns(rows: pd.DataFrame, dtypes: Mapping[str, str], *extra: str) -> pd.DataFrame:
    """Return `rows` with a new index, and exactly the columns of `dtypes` and `extra`.

    A missing column or cell gets its dtype's default: "", False, -1 or NaN.
    """
    columns = {
        name: _conform_column(rows[name], dtype)
        if name in rows
        else _create_default(dtype).repeat(len(rows))
        for name, dtype in dtypes.items()
    }
    return pd.DataFrame(columns | {name: rows[name].array for name in extra})


def _conform_column(values: "pd.Series[Any]", dtype: str) -> ExtensionArray:
    if values.dtype.name != dtype or values.array.isna().any():
        values = values.fillna(_DEFAULTS[dtype]).astype(pandas_dtype(dtype))
    array: ExtensionArray = values.array
    return array


@cache
def _create_default(dtype: str) -> ExtensionArray:
    return pd.Series([_DEFAULTS[dtype]], dtype=dtype).array
