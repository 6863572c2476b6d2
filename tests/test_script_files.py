"""All that decides the results of a user's script is in its fingerprint, and nothing else is."""

import shutil
import sys

import pytest

from daer_core.data.sources import Script
from daer_core.errors import DaerError
from pipelines.execution.runtime import Runtime
from pipelines.workspace.base import Workspace

SCRIPT = Script("task.py", "Task")
TASK = """
from daer_core import OwnTask
from hints.package import api

class Task(OwnTask):
    seed_names, output_names, max_loss, seeds = ["hint"], ["number"], 1, [[0]]
    value = api.VALUE
    forward = loss = is_correct = print
"""


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def create_workspace(root, source, section=""):
    params = f"preset: demo\ntasks: {{sums: {{file: task.py, {section}}}}}"
    write_files(root, {"task.py": source, "params.yaml": params})
    return root


def is_covered(root, name, script=SCRIPT):
    write_files(root, {name: "1"})
    before = Workspace(root).hash_user_file(script)
    write_files(root, {name: "22"})
    return Workspace(root).hash_user_file(script) != before


@pytest.mark.parametrize(
    ("source", "name", "expected"),
    [
        ("", "model.pt", True),
        ("", "checkpoints/best/model.safetensors", True),
        ("load('table.json')", "table.json", True),
        ("load('.hidden/table.json')", ".hidden/table.json", True),
        ("load(HERE / 'models' / 'v2' / 'head.dat')", "models/v2/head.dat", True),
        ("load(f'{HERE}/head.dat')", "head.dat", True),
        ("load('../shared/head.dat')", "../shared/head.dat", True),
        ("load('../shared')", "../shared/config.json", True),
        ("load('sums/head.pt')", "sums/head.pt", True),
        ("W = 'model.pt'; save(net, W); Net(W)", "model.pt", True),
        ("", "notes.txt", False),
        ("", ".hidden/model.pt", False),
        ("", "environment/lib/model.pt", False),
        ("load('artifacts')", "artifacts/sums/model.safetensors", False),
        ("load('reports/metrics.json')", "reports/metrics.json", False),
        ("load('inbox')", "inbox/sums/clip.npy", False),
        ("load('photos')", "photos/clip.npy", False),
        ("load('sums', 'study.csv')", "sums/study.csv", False),
        ("load('clips')", "clips/1.gif", False),
        ("LOG = Path('calls.txt'); LOG.open('a')", "calls.txt", False),
        ("np.save('last.npy', outputs)", "last.npy", False),
        ("OUT = Path('out'); OUT.exists(); np.save(OUT / name, outputs)", "out/1.npy", False),
    ],
)
def test_files_that_count_by_default(tmp_path, source, name, expected):
    root = create_workspace(tmp_path / "workspace", source)
    write_files(root, {"environment/pyvenv.cfg": "", "../shared/model.bin": ""})
    assert is_covered(root, name) == expected


def test_a_path_that_one_module_writes_and_another_reads_counts(tmp_path):
    root = create_workspace(tmp_path, "from paths import WEIGHTS; load(WEIGHTS)")
    write_files(root, {"paths.py": "WEIGHTS = 'head.dat'; save(net, WEIGHTS)"})
    assert is_covered(root, "head.dat")


def test_digests_hold_no_absolute_path(tmp_path):
    root = create_workspace(tmp_path / "first", f"load({str(tmp_path / 'head.dat')!r})")
    write_files(root, {"model.pt": ""})
    assert is_covered(root, "../head.dat")
    digests = Workspace(root).hash_user_file(SCRIPT)
    assert str(tmp_path) not in str(digests)
    assert Workspace(shutil.copytree(root, tmp_path / "a/second")).hash_user_file(SCRIPT) == digests


def test_the_files_parameter_of_a_task_and_of_a_method(tmp_path):
    section = "files: [tables], methods: {mine: {file: mine.py, files: [prior.csv]}}"
    root, method = create_workspace(tmp_path, "", section), Script("mine.py", "OwnMethod")
    write_files(root, {"mine.py": ""})
    with pytest.raises(DaerError, match="tables: there is no such file, though `files` names it"):
        Workspace(root).hash_user_file(SCRIPT)
    assert is_covered(root, "tables/deep/a.csv")
    assert is_covered(root, "prior.csv", method)
    assert not is_covered(root, "prior.csv")


def test_the_task_is_reloaded_after_a_relative_import_or_a_weight_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(create_workspace(tmp_path, TASK))
    sources = {
        "hints/package/api.py": "from . import scale\nfrom ..bias import BIAS\n"
        "VALUE = scale.SCALE * int(open('weight.dat').read()) + BIAS",
        "hints/package/scale.py": "SCALE = 2",
        "hints/bias.py": "BIAS = 1",
        "weight.dat": "10",
    }
    write_files(tmp_path, sources)
    for change, expected in (
        ({}, 21),
        ({"hints/package/scale.py": "SCALE = 3"}, 31),
        ({"hints/bias.py": "BIAS = 2"}, 32),
        ({"weight.dat": "20"}, 62),
    ):
        write_files(tmp_path, change)
        assert Runtime(Workspace(tmp_path)).load_task("sums").value == expected
