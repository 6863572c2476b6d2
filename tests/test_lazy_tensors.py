"""Rows that stay in a file, and stages that read a bounded number of them at a time."""

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from assets.counterfactual import load_methods
from benchmarks._workspaces import StoredTask
from daer_core import DaerError, evidence
from daer_core.nn import lazy_tensors
from daer_core.nn.lazy_tensors import LazyTensors
from daer_core.study import runs
from daer_core.study.replay import replay_study

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.float64]


@given(
    st.lists(st.sampled_from(DTYPES), min_size=1, max_size=3),
    st.lists(st.integers(0, 3), max_size=2),
    st.lists(st.integers(0, 6)),
)
def test_files_agree_with_the_safetensors_library(tmp_path, dtypes, shape, rows):
    generator, rows = torch.Generator().manual_seed(0), torch.tensor(rows, dtype=torch.int64)
    tensors = {
        f"entry {index}": torch.randint(3, (7, *shape), generator=generator).to(dtype)
        for index, dtype in enumerate(dtypes)
    }
    expected = {name: values[rows] for name, values in tensors.items()}
    save_file(tensors, tmp_path / "library")
    torch.testing.assert_close(dict(LazyTensors.open(tmp_path / "library").take(rows)), expected)

    batches = (
        {name: values[start : start + 3] for name, values in tensors.items()} for start in (0, 3, 6)
    )
    LazyTensors.concatenate(batches).take(rows).save(tmp_path / "daer")
    torch.testing.assert_close(load_file(tmp_path / "daer"), expected)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3))))
def test_gathering_in_batches_is_indexing(monkeypatch, cells):
    monkeypatch.setattr(lazy_tensors, "_BATCH_BYTES", 130)
    values = torch.arange(80).view(10, 4, 2)
    rows, columns = torch.tensor(cells, dtype=torch.int64).view(-1, 2).T
    lazy = LazyTensors.concatenate([{"values": values}]).entries["values"].take(slice(0, 10, 2))
    assert lazy.gather(rows, columns).equal(values[::2][rows, columns])


def test_an_open_file_outlives_its_replacement(tmp_path):
    save_file({"values": torch.ones(2)}, tmp_path / "old")
    save_file({"values": torch.zeros(2)}, tmp_path / "new")
    opened = LazyTensors.open(tmp_path / "old")
    (tmp_path / "new").replace(tmp_path / "old")
    assert opened["values"].tolist() == [1, 1]


def test_batches_of_different_shapes_are_refused():
    with pytest.raises(DaerError, match="'prediction' has different shapes"):
        LazyTensors.concatenate({"prediction": torch.zeros(1, width)} for width in (2, 3))


def test_stages_read_a_batch_at_a_time_and_its_size_changes_no_score(built_workspace, monkeypatch):
    stored, read_rows, row_counts = (
        StoredTask(built_workspace, "viewpoint"),
        lazy_tensors._RowFile._read_rows,
        [],
    )

    def count_rows(file, indices):
        row_counts.append(len(indices))
        return read_rows(file, indices)

    monkeypatch.setattr(lazy_tensors._RowFile, "_read_rows", count_rows)
    monkeypatch.setattr(evidence, "_BATCH_ELEMENTS", 16 * 2116)
    monkeypatch.setattr(lazy_tensors, "_BATCH_BYTES", 16 * 2116 * 4)
    task, lesson, run = stored.task, stored.load_lesson(), runs.Run(1, 0, 0)
    methods = load_methods(task, *map(stored.load_asset, ("beliefs", "counterfactual")))
    assert lesson.questions["fold"].value_counts().max() > 16

    runs.run_rejectors(task, lesson, run, {}, None)
    runs.run_prior_rivals(task, lesson, run, methods[1], has_daer_inputs=True)
    scores = runs.run_counterfactual(task, lesson, 1, stored.load_priors(1)).scores
    replay = replay_study(task, lesson, stored.load_asset("scores").by_seed, methods, 0)
    assert max(row_counts) == 16

    expected = stored.load_asset("counterfactual")["fold_1"].scores
    pd.testing.assert_frame_equal(scores, expected, rtol=0.02)
    tables = (
        table.set_index(["question", "rule", "answer_count"]).sort_index()[["score", "real_count"]]
        for table in (replay, stored.load_asset("policies").replay)
    )
    pd.testing.assert_frame_equal(*tables, rtol=1e-3, atol=1e-4)
