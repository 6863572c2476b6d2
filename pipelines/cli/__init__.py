"""The `daer` command. Commands import what they need when they run, so that each starts fast."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from daer_core.errors import DaerError, format_error
from pipelines.cli import answers, files, sync, workspace

# By name, so that a quick command need not import Dagster.
_INTERRUPTS = ("KeyboardInterrupt", "DagsterExecutionInterruptedError")
# Collecting garbage among torch's and Dagster's imports takes seconds at the default of 700.
_GC_THRESHOLD = 200_000

app = typer.Typer(
    help="Find the seeds that are worth asking for again.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: list[Callable[..., None]] = [
    workspace.init,
    workspace.run,
    workspace.status,
    answers.ask,
    sync.sync,
    answers.withdraw,
    answers.explain,
    workspace.ui,
    workspace.worker,
    workspace.push,
    files.seeds,
    files.evaluate,
    files.plan,
]
for command in _COMMANDS:
    app.command()(command)
app.command(hidden=True)(workspace.stamps)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"daer {version('daer')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


class _ConsoleHandler(logging.Handler):
    """The steps that are computed go to standard output, and other messages to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        stream = sys.stdout if record.name == "daer.steps" else sys.stderr
        print(prefix + record.getMessage(), file=stream, flush=True)


def configure_logging() -> None:
    logger = logging.getLogger("daer")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [_ConsoleHandler()], False


@contextmanager
def reraise_dropped_interrupts() -> Iterator[None]:
    """Python drops what a finalizer raises, so an interrupt that lands in one is sent again."""
    default_hook = sys.unraisablehook

    def resend_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type.__name__ in _INTERRUPTS:
            # Sent at once, it would land in this hook and be dropped too.
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            default_hook(dropped)

    sys.unraisablehook = resend_interrupt
    try:
        yield
    finally:
        sys.unraisablehook = default_hook


def main() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    # Tables are UTF-8 in any locale, which may have no encoding for a photo's name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    configure_logging()
    try:
        with reraise_dropped_interrupts():
            app()
    except (DaerError, OSError) as error:
        sys.exit(f"error: {format_error(error)}")
