"""Random months of use, against a plain reference model of the rules in docs/requery.md."""

import json
import math
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import pandas as pd
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from pipelines.inbox import listing
from tests.crowd_files import (
    build_annotation,
    build_choices_result,
    build_click_result,
    build_exported_task,
)
from tests.loop_harness import LoopHarness, describe_question
from tests.workspaces import write_batch

SHARE, THRESHOLD, TRIES = 0.5, 50, 2
EMPTY, HIDDEN = "", "not visible"
values = st.sampled_from([10, 20, 45, 60, 90, 120, 140, EMPTY, HIDDEN])
picks = st.integers(0, 999)


@dataclass(frozen=True)
class Answer:
    """`key` is the annotation's project and id, or for a table's row all that the row says."""

    key: tuple
    number: int
    round: int
    value: object
    is_expert: bool = False
    edit_count: int = 0


@dataclass
class File:
    name: str
    answers: list
    # Withdrawals go by this, which a rename keeps.
    batch: int


class ReferenceModel:
    """Replays every delivery that is not withdrawn, one at a time."""

    def __init__(self):
        self.deliveries, self.withdrawn, self.scores = [], set(), {}

    def get_current(self):
        current = {}
        for batch, key, answer in self.deliveries:
            if batch not in self.withdrawn:
                current[key] = answer
        return [answer for answer in current.values() if answer]

    def deliver(self, file, score_factor, corrected=None):
        current = self.get_current()
        self.deliveries += [(file.batch, corrected.key, None)] if corrected else []
        for answer in file.answers:
            if not isinstance(answer.value, str) and answer not in current:
                self.scores[answer.key, answer.value] = answer.value * score_factor
            self.deliveries.append((file.batch, answer.key, answer))

    def list_rounds(self, number, include_withdrawn=False):
        return {
            answer.round
            for batch, _, answer in self.deliveries
            if answer and answer.number == number
            if include_withdrawn or batch not in self.withdrawn
        }

    def describe(self, number, tasks):
        """The status of a question, and the score of its seed."""
        answers = [answer for answer in self.get_current() if answer.number == number]
        crowd = [answer for answer in answers if not answer.is_expert]
        scores = sorted(
            self.scores[a.key, a.value] for a in crowd if a.value not in (EMPTY, HIDDEN)
        )
        hidden_count = sum(answer.value == HIDDEN for answer in crowd)
        credible_count = sum(score <= THRESHOLD for score in scores)
        if experts := [a for a in answers if a.is_expert and a.value != EMPTY]:
            last = experts[-1]
            return "not visible" if last.value == HIDDEN else "final", self.scores.get(
                (last.key, last.value)
            )
        if credible_count >= max(hidden_count, 1):
            return "accepted", scores[0]
        if hidden_count >= max(len(scores), 1) and not credible_count:
            return "not visible", None
        status, own = "deferred", [task["try"] for task in tasks if task["number"] == number]
        if own and own[-1] not in self.list_rounds(number, include_withdrawn=True):
            status = "pending" if own[-1] else "escalated"
        return status, scores[0] if scores else None


class LoopMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory, self.patch = (
            tempfile.TemporaryDirectory(),
            mock.patch.object(listing, "QUIET_SECONDS", 0),
        )
        self.patch.start()
        self.harness = LoopHarness(Path(self.directory.name, "w"), budget="50%", tries=TRIES)
        self.model, self.files, self.tasks, self.task_files = ReferenceModel(), [], [], {}
        self.question_count = self.file_count = self.annotation_count = 0

    def teardown(self):
        self.patch.stop()
        self.directory.cleanup()

    @initialize(xs=st.lists(values, min_size=4, max_size=6), is_table=st.booleans())
    def start(self, xs, is_table):
        self.add_file(self.create_first_answers(xs, is_table), is_table)

    @rule(xs=st.lists(values, min_size=1, max_size=4), is_table=st.booleans())
    def answer_new_questions(self, xs, is_table):
        self.add_file(self.create_first_answers(xs, is_table), is_table)

    @precondition(lambda self: self.tasks)
    @rule(xs=st.lists(values, min_size=1, max_size=3), pick=picks, are_all=st.booleans())
    def answer_tasks_with_several_workers(self, xs, pick, are_all):
        last = self.tasks[-1 - pick % min(3, len(self.tasks))]
        tasks = [t for t in self.tasks if t["path"] == last["path"]] if are_all else [last]
        # Each export is of a new project, whose ids start from 1.
        answers = [
            Answer((self.file_count, id_, task["number"]), task["number"], task["try"], x)
            for task in tasks
            for id_, x in enumerate(xs, 1)
        ]
        self.add_file([replace(a, is_expert=last["try"] == 0) for a in answers], is_table=False)

    @rule(pick=picks, x=values)
    def answer_as_expert(self, pick, x):
        number = pick % self.question_count
        self.add_file([Answer((self.file_count, 1, number), number, 0, x, True)], is_table=False)

    @precondition(lambda self: self.list_crowd_files())
    @rule(pick=picks, xs=st.lists(values, min_size=1, max_size=3), keeps_rows=st.booleans())
    def overwrite_file(self, pick, xs, keeps_rows):
        file = self.pick_file(pick)
        new = self.create_first_answers(xs, file.name.endswith(".csv"))
        file.answers = file.answers * keeps_rows + new
        self.deliver_file(file)

    @precondition(lambda self: self.list_crowd_files())
    @rule(pick=picks, x=values)
    def correct_row(self, pick, x):
        file = self.pick_file(pick)
        old = file.answers[pick % len(file.answers)]
        if old.value != x:
            is_table = file.name.endswith(".csv")
            new = replace(old, value=x, edit_count=old.edit_count + 1)
            new = Answer((old.number, x), old.number, 1, x) if is_table else new
            file.answers = [new if answer == old else answer for answer in file.answers]
            self.deliver_file(file, old if is_table else None)

    @precondition(lambda self: self.list_crowd_files())
    @rule(pick=picks, action=st.sampled_from(["rename", "copy", "delete", "save again"]))
    def move_file(self, pick, action):
        file = self.pick_file(pick)
        path, before = self.get_path(file), self.harness.get_answers()
        content = path.read_bytes()
        if action == "save again":
            path.write_bytes(content + b"\n")
        elif action == "copy":
            path.with_stem(f"copy of {path.stem}").write_bytes(content)
        else:
            path.unlink()
        if action == "rename":
            file.name = f"renamed {file.name}"
            self.get_path(file).write_bytes(content)
        elif action == "delete":
            self.files.remove(file)
        assert self.harness.run() == []
        pd.testing.assert_frame_equal(self.harness.get_answers(), before)

    @precondition(lambda self: self.files)
    @rule(pick=picks)
    def withdraw_batch(self, pick):
        file = self.files.pop(pick % len(self.files))
        self.harness.withdraw(file.name)
        self.model.withdrawn.add(file.batch)
        assert self.harness.run() == []
        self.check_answers()

    @rule(factor=st.sampled_from([0.5, 1, 2]))
    def retrain(self, factor):
        self.harness.score_factor = factor
        assert self.harness.run() == []
        self.check_answers()

    @precondition(lambda self: self.list_crowd_files())
    @rule(pick=picks)
    def replan_batch(self, pick):
        file = self.pick_file(pick)
        name = file.name.rpartition(".")[0]
        issued = self.harness.run(name)
        planned = self.read_plan(name).index
        assert {answer.number for answer in file.answers} <= set(planned)
        for answer in self.model.get_current():
            if answer.number in planned and not isinstance(answer.value, str):
                self.model.scores[answer.key, answer.value] = (
                    answer.value * self.harness.score_factor
                )
        self.check_plan(name, issued)

    def list_crowd_files(self):
        return [file for file in self.files if not file.name.startswith("expert")]

    def pick_file(self, pick):
        return self.list_crowd_files()[pick % len(self.list_crowd_files())]

    def get_path(self, file):
        return self.harness.root / "inbox/viewpoint" / file.name

    def create_first_answers(self, xs, is_table):
        numbers = range(self.question_count, self.question_count + len(xs))
        self.question_count += len(xs)
        return [
            Answer((number, x) if is_table else (0, 1, number), number, 1, x)
            for number, x in zip(numbers, xs, strict=True)
        ]

    def add_file(self, answers, is_table):
        self.file_count += 1
        name = (
            "expert/" * answers[0].is_expert + f"{self.file_count}.{'csv' if is_table else 'json'}"
        )
        self.files.append(File(name, answers, self.file_count))
        self.deliver_file(self.files[-1])

    def deliver_file(self, file, corrected=None):
        if file.name.endswith(".csv"):
            self.harness.write_clicks(
                file.name, [(a.number, a.value) for a in file.answers], **{"try": 1}
            )
        else:
            write_batch(
                self.harness.root, "viewpoint", file.name, list(map(self.export, file.answers))
            )
        self.model.deliver(file, self.harness.score_factor, corrected)
        self.check_plan(file.name.rpartition(".")[0], self.harness.run())

    @staticmethod
    def export(answer):
        results = {EMPTY: [], HIDDEN: [build_choices_result(HIDDEN)]}.get(answer.value)
        results = [build_click_result(answer.value, 5, (160, 1200))] if results is None else results
        given = build_annotation(answer.key[1], *results)
        given["updated_at"] = f"2026-01-01T10:{answer.edit_count:02}:00Z"
        data = describe_question(answer.number) | {"try": answer.round}
        return build_exported_task(data, given) | {"project": 1 + answer.key[0]}

    def read_plan(self, name):
        plan = pd.read_csv(self.harness.root / f"reports/viewpoint/plans/{name}.csv")
        return plan.set_index(plan["bottom"] - 1000)

    def check_plan(self, name, issued):
        for task in issued:
            assert self.model.describe(task["number"], self.tasks)[0] == "deferred"
            is_exhausted = len(self.model.list_rounds(task["number"]) - {0}) >= TRIES
            assert (task["try"] == 0) == is_exhausted
        self.tasks += issued
        assert max(Counter((t["number"], t["try"]) for t in self.tasks).values(), default=1) == 1
        for path in self.harness.root.glob("reports/viewpoint/*/**/*.json"):
            content = json.loads(path.read_text())
            assert self.task_files.setdefault(path, content) == content

        statuses = self.check_answers()
        budget = math.ceil(SHARE * len(statuses))
        assert not issued or len(self.tasks) <= budget
        escalated = {task["number"] for task in self.tasks if task["try"] == 0}
        if "deferred" in statuses.drop(escalated, errors="ignore").tolist():
            reserve = statuses.tolist().count("pending") / 2
            assert len(self.tasks) + reserve >= budget
        decisions = {"pending": "requery", "escalated": "escalate", "deferred": "deferred"}
        for number, decision in self.read_plan(name)["decision"].items():
            assert decision == decisions.get(statuses[number], "accept")

    def check_answers(self):
        table = self.harness.get_answers()
        numbers = [n for n in range(self.question_count) if self.model.list_rounds(n)]
        assert table.index.tolist() == numbers
        for number, row in table.iterrows():
            score = None if pd.isna(row["score"]) else row["score"]
            assert (row["status"], score) == self.model.describe(number, self.tasks)
            assert row["tries"] == len(self.model.list_rounds(number) - {0})
        return table["status"]


TestLoop = LoopMachine.TestCase
TestLoop.settings = settings(max_examples=settings().max_examples // 10, stateful_step_count=16)
