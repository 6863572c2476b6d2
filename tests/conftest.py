import shutil
import sys

import pytest

from pipelines.cli import configure_logging, main
from pipelines.inbox import listing
from tests.workspaces import update_workspace, write_tiny_params

configure_logging()


@pytest.fixture(scope="session")
def built_workspace(tmp_path_factory):
    """A tiny demo workspace, up to date. Tests that change anything take `workspace`."""
    root = write_tiny_params(tmp_path_factory.mktemp("built"))
    update_workspace(root)
    return root


@pytest.fixture
def workspace(built_workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "QUIET_SECONDS", 0)
    return shutil.copytree(built_workspace, tmp_path / "an équipe's workspace")


@pytest.fixture
def daer(monkeypatch, capsys):
    """The command line, in this process: gives the exit status, the output and the errors."""

    def run_cli(*arguments, cwd=None):
        if cwd:
            monkeypatch.chdir(cwd)
        monkeypatch.setattr(sys, "argv", ["daer", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        code = exit_info.value.code
        return (1, out, err + code) if isinstance(code, str) else (code or 0, out, err)

    return run_cli


@pytest.fixture
def s3():
    """A client of a mock S3 on loopback, which has an empty bucket named `team`."""
    import boto3
    from moto.backends import get_backend
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    client.create_bucket(Bucket="team")
    yield client
    get_backend("s3").reset()
    server.stop()
