"""The same assets on Celery, with Redis as the broker and the store on a shared file system."""

import logging
import os
import socket
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import dagster as dg

from daer_core.errors import DaerError
from pipelines.definitions import JOB, build_definitions
from pipelines.execution.pool import (
    NAME_TAG,
    manage_pool_slots,
    monitor_liveness,
    register_liveness,
)
from pipelines.store.files import hash_json
from pipelines.workspace.base import Workspace

try:
    from celery import Celery, signals
    from dagster_celery import celery_executor
    from dagster_celery.executor import CeleryExecutor
    from dagster_celery.make_app import make_app
    from dagster_celery.tasks import create_task
    from kombu.exceptions import OperationalError
except ImportError:
    raise DaerError("the cluster needs daer's extra `cluster`; install daer[cluster]") from None

# The URL may hold a password, which must stay out of Dagster's records.
_BROKER = "DAER_BROKER"
# Redis sends a step again after this long, so it must outlast any step.
_VISIBILITY_TIMEOUT_SECONDS = 365 * 24 * 3600
logger = logging.getLogger("daer")


def execute_on_cluster(
    workspace: Workspace,
    instance: dg.DagsterInstance,
    selection: Sequence[dg.AssetKey],
    broker: str,
    config: Mapping[str, object],
) -> dg.JobExecutionResult:
    """Materialize the assets in `selection` with the run `config`, on the workers of `broker`."""
    app, name = _connect_app(workspace, broker), uuid.uuid4().hex

    def requeue_step(delivery_tag: str) -> None:
        logger.info("a worker died; its step goes back on the queue")
        with app.connection_for_write() as connection:
            connection.default_channel.qos.restore_by_tag(delivery_tag)

    # Workers cache a job by its arguments, so the name makes them read params.yaml anew.
    job = dg.build_reconstructable_job(__name__, build_job.__name__, (str(workspace.root), name))  # type: ignore[arg-type]
    addresses = {"broker": {"env": _BROKER}, "backend": {"env": _BROKER}}
    execution = {"config": addresses | {"config_source": _get_settings(workspace)}}
    logger.info("%d assets are for the workers of the queues cpu and gpu", len(selection))
    with (
        manage_pool_slots(workspace, instance, name),
        monitor_liveness(workspace.local / "claims", requeue_step),
    ):
        run_config = {**config, "execution": execution}
        return dg.execute_job(
            job, instance, run_config, {NAME_TAG: name}, asset_selection=selection
        )


def build_job(root: str, _name: str) -> dg.JobDefinition:
    # The process that launched the run manages its pool slots.
    definitions = build_definitions(
        Workspace(Path(root)), lambda *_: nullcontext(), celery_executor
    )
    return definitions.resolve_job_def(JOB)


def run_worker(workspace: Workspace, broker: str, queues: list[str]) -> None:
    """Steps run in this very process, so that their inputs stay on its GPU."""
    app, claim = _connect_app(workspace, broker), ExitStack()
    create_task(app)

    def claim_step(request: Any, **_: object) -> None:
        claim.enter_context(
            register_liveness(workspace.local / "claims", request.message.delivery_tag)
        )

    signals.task_received.connect(claim_step, weak=False)
    signals.task_postrun.connect(lambda **_: claim.close(), weak=False)
    name = f"daer-{os.getpid()}@{socket.gethostname()}"
    options = ["--pool=solo", "--without-mingle", "--without-gossip", "--without-heartbeat"]
    app.worker_main(["worker", *options, f"--queues={','.join(queues)}", f"--hostname={name}"])


def _connect_app(workspace: Workspace, broker: str) -> Any:
    os.environ[_BROKER] = broker = _add_tls_defaults(broker)
    app: Celery = make_app(
        CeleryExecutor.for_cli(broker, broker, None, _get_settings(workspace)).app_args()
    )
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=2, interval_start=0.5, interval_step=0.5)
    except OperationalError as error:
        remedy = "start it, or correct its URL"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            remedy = "use its certificate's host name, and ?ssl_ca_certs=FILE for a private CA"
        raise DaerError(f"Redis cannot be reached ({error}); {remedy}") from None
    except (KeyError, TypeError, ValueError):
        # The parser's message may quote a part of the password.
        raise DaerError(
            "the broker's URL has an invalid port, database or option; "
            "percent-encode the punctuation in its password"
        ) from None
    return app


def _add_tls_defaults(broker: str) -> str:
    """Return the URL `broker` with verification on, unless it says otherwise or has no TLS."""
    address, _, query = broker.partition("?")
    options = dict(parse_qsl(query))
    if broker.startswith("rediss://"):
        # With neither option, the broker would accept any certificate and the backend would fail.
        defaults = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"}
        return f"{address}?{urlencode(defaults | options)}"
    if not broker.startswith("redis://"):
        raise DaerError("the broker must be Redis, as in redis://host:6379/0 or rediss:// for TLS")
    if any(name.startswith("ssl_") for name in options):
        raise DaerError("the broker's URL has ssl_ options, so it must start with rediss://")
    return broker


def _get_settings(workspace: Workspace) -> dict[str, object]:
    return {
        # A step stays in Redis until it is done, and is sent again only if its worker dies.
        "task_acks_late": True,
        "broker_transport_options": {
            "visibility_timeout": _VISIBILITY_TIMEOUT_SECONDS,
            "global_keyprefix": f"daer-{hash_json(str(workspace.root))[:12]}:",
            "max_retries": 3,
        },
        "worker_redirect_stdouts": False,
        "worker_enable_remote_control": False,
    }
