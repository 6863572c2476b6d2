"""One unusable object does not stop the rest of an S3 inbox from being mirrored."""

import pytest

from pipelines.inbox import s3 as s3_inbox


@pytest.fixture
def mirror(s3, tmp_path):
    def run():
        directory = tmp_path / "inbox"
        failures = s3_inbox.mirror("s3://team/in/", s3.meta.endpoint_url, directory)
        files = (path for path in directory.rglob("*") if path.is_file())
        return failures, {f.relative_to(directory).as_posix(): f.read_text() for f in files}

    return run


def test_unusable_objects_are_reported_and_the_others_mirrored(s3, mirror, monkeypatch):
    expected = {
        "both": "also a prefix",
        "n" * 300: "not a valid file name",
        "../up.csv": "not a safe",
        "old.csv": "archived",
        "gone.csv": "deleted",
    }
    for key in (*expected, "both/a.csv", "z.csv"):
        storage_class = "GLACIER" if key == "old.csv" else "STANDARD"
        s3.put_object(Bucket="team", Key=f"in/{key}", Body=b"x", StorageClass=storage_class)
    s3.put_object(Bucket="team", Key="in/marker/", Body=b"")
    list_versions = s3_inbox._list_versions

    def list_and_delete(*arguments):
        versions = list_versions(*arguments)
        s3.delete_object(Bucket="team", Key="in/gone.csv")
        return versions

    monkeypatch.setattr(s3_inbox, "_list_versions", list_and_delete)
    failures, files = mirror()
    assert files == {"both/a.csv": "x", "z.csv": "x"}
    assert failures.keys() == expected.keys()
    assert all(reason in failures[key] for key, reason in expected.items())


def test_a_key_may_turn_into_a_prefix_and_back(s3, mirror):
    for key in ("week", "week/1/a.csv", "week"):
        s3.put_object(Bucket="team", Key=f"in/{key}", Body=key.encode())
        assert mirror() == ({}, {key: key})
        s3.delete_object(Bucket="team", Key=f"in/{key}")
