"""The requests to Label Studio, through its SDK. No error from here contains a token."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import httpx
from label_studio_sdk import LabelStudio
from label_studio_sdk.core.api_error import ApiError
from label_studio_sdk.core.parse_error import ParsingError
from label_studio_sdk.core.request_options import RequestOptions

from daer_core.errors import DaerError
from daer_core.formats.label_studio_regions import format_timestamp, get_latest, read_provenance
from daer_core.requery.annotators import compute_pseudonym
from pipelines.sync.model import MODEL_VERSION, JsonObject, RemoteTask

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

TOKEN_VARIABLE = "LABEL_STUDIO_API_KEY"
PAGE_SIZE = 500
MAX_RETRIES = 2
_TIMEOUT = httpx.Timeout(60, connect=10)
# The SDK retries after a 5xx status or a dropped connection, when the server may have stored the
# request already. The next synchronization lists what exists, so a POST needs no retry.
_NO_RETRY = RequestOptions(max_retries=0)
_ANNOTATION_FIELDS = ("id", "result", "was_cancelled", "created_at", "updated_at", "last_action")
# The server applies `include` to a task and to each of its annotations alike.
_INCLUDED_FIELDS = ",".join(("data", "annotations", "reviews", "accepted", *_ANNOTATION_FIELDS))
# Access tokens, which the SDK obtains with the user's token, are JSON Web Tokens.
_JSON_WEB_TOKEN = r"eyJ[\w.-]+"
_MAX_DETAIL_LENGTH = 400
_PHOTO_ADVICE = (
    "start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true and "
    "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={root}, or give `photos` in params.yaml "
    "URLs that annotators' browsers can load"
)


def _reauthenticate_once(
    method: Callable[Concatenate["Server", Parameters], Result],
) -> Callable[Concatenate["Server", Parameters], Result]:
    """Repeat a request with a new access token: by the server's clock, the last may be expired."""

    @wraps(method)
    def call(server: "Server", /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return method(server, *args, **kwargs)
        except ApiError as error:
            if error.status_code != httpx.codes.UNAUTHORIZED:
                raise
        server.client.get_auth_headers(refresh=True)
        return method(server, *args, **kwargs)

    return call


class Server:
    """A connection from `connect`, which converts the errors of these methods."""

    def __init__(self, url: str, client: LabelStudio, http_client: httpx.Client) -> None:
        self.url, self.client, self._http_client = url, client, http_client

    @_reauthenticate_once
    def list_projects(self) -> dict[int, str]:
        """Return each project's title and description as one text, by its id."""
        projects: Iterable[Any] = self.client.projects.list(
            include="id,title,description", page_size=100
        )
        return {project.id: f"{project.title}\n{project.description}" for project in projects}

    @_reauthenticate_once
    def create_project(self, title: str, description: str, labeling_config: str) -> int:
        project = self.client.projects.create(
            title=title,
            description=description,
            label_config=labeling_config,
            model_version=MODEL_VERSION,
            show_collab_predictions=True,
            # The task with the lowest prediction score comes first.
            sampling="Uncertainty sampling",
            # A skip uses up its round in the answer log, so it must close the task here too.
            skip_queue="IGNORE_SKIPPED",
            request_options=_NO_RETRY,
        )
        assert project.id is not None
        return project.id

    def list_tasks(
        self, project: int, after_id: int = 0, annotator_key: bytes | None = None
    ) -> list[RemoteTask]:
        """Return the project's tasks with ids above `after_id`, in the order of their ids.

        Pages are selected by id. With page numbers, a concurrent deletion would hide a task.
        With an `annotator_key`, each annotation has its annotator's pseudonym as `completed_by`.
        """
        tasks: list[RemoteTask] = []
        while page := self._list_page(project, tasks[-1].id if tasks else after_id, annotator_key):
            tasks += page
        return tasks

    @_reauthenticate_once
    def import_tasks(self, project: int, tasks: Sequence[Any]) -> None:
        self.client.projects.import_tasks(project, request=tasks, request_options=_NO_RETRY)

    @_reauthenticate_once
    def delete_unanswered_task(self, task_id: int) -> bool:
        """Delete a task unless it has been annotated since it was listed. Return whether it was."""
        try:
            if self.client.tasks.get(str(task_id)).annotations:
                return False
            self.client.tasks.delete(str(task_id))
        except ApiError as error:
            if error.status_code != httpx.codes.NOT_FOUND:
                raise
        return True

    @_reauthenticate_once
    def serve_photos(self, project: int, root: Path, directory: Path, sample_url: str) -> None:
        """Give the project a storage on `directory`, and check that `sample_url` then loads.

        Args:
            project: The project's id.
            root: The workspace, which must be the server's document root.
            directory: The directory of photos, under `root`.
            sample_url: The URL of one of those photos, relative to the server.
        """
        storages, advice = self.client.import_storage.local, _PHOTO_ADVICE.format(root=root)
        if str(directory) not in [storage.path for storage in storages.list(project=project)]:
            try:
                storages.create(
                    project=project,
                    path=str(directory),
                    title="daer photos",
                    # It matches no file, so the storage's Sync button makes no tasks.
                    regex_filter="(?!)",
                    request_options=_NO_RETRY,
                )
            except ApiError as error:
                if error.status_code not in (httpx.codes.BAD_REQUEST, httpx.codes.FORBIDDEN):
                    raise
                raise DaerError(
                    f"{self.url} refuses to serve {directory} ({_format_detail(error)}); {advice}"
                ) from None
        response = self._http_client.get(
            self.url + sample_url, headers=self.client.get_auth_headers()
        )
        if not response.is_success:
            raise DaerError(f"{response.url} returns HTTP {response.status_code}; {advice}")

    @_reauthenticate_once
    def _list_page(self, project: int, after_id: int, key: bytes | None) -> list[RemoteTask]:
        condition = {"filter": "filter:tasks:id", "operator": "greater", "type": "Number"}
        filters = {"conjunction": "and", "items": [condition | {"value": after_id}]}
        page: Any = self.client.tasks.list(
            project=project,
            query=json.dumps({"filters": filters, "ordering": ["tasks:id"]}),
            page_size=PAGE_SIZE,
            include=_INCLUDED_FIELDS + ",completed_by" * bool(key),
            # A resolved URL has a signature, which must not reach the inbox.
            resolve_uri=False,
        )
        tasks: list[Any] = page.items or []
        if any(task.id <= after_id for task in tasks):
            raise DaerError(f"{self.url} ignores the filter on task ids; upgrade Label Studio")
        return [
            RemoteTask(
                task.id,
                project,
                task.data,
                [_anonymize_annotation(a, key) for a in task.annotations],
            )
            for task in tasks
        ]


def _anonymize_annotation(annotation: JsonObject, key: bytes | None) -> JsonObject:
    """Keep the fields that daer reads. None of them identifies an annotator or a reviewer."""
    fields = {name: annotation.get(name) for name in _ANNOTATION_FIELDS}
    if key:
        worker_id = read_provenance(annotation, None, None)["worker_id"]
        fields["completed_by"] = compute_pseudonym(worker_id, key)
    if review := get_latest(annotation.get("reviews")):
        fields["reviews"] = [{"accepted": review.get("accepted")}]
        # The answer log lifts a rejection only for a version with a later `updated_at`.
        times = (annotation.get("updated_at"), review.get("created_at"))
        fields["updated_at"] = max(map(format_timestamp, times))
    return fields


@contextmanager
def connect(url: str) -> Iterator[Server]:
    """Connect to `url` with the environment's token. A failed request raises a `DaerError`."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    # httpx would quote an invalid header value in its error.
    if not re.fullmatch(r"[!-~]+", token):
        raise DaerError(
            f"{TOKEN_VARIABLE} is {'not a token' if token else 'not set'}; set it to the token "
            f"from {url}/user/account"
        )
    try:
        # Redirects are not followed, since a 307 would forward the token in a request's body.
        with httpx.Client(timeout=_TIMEOUT) as http_client:
            client = LabelStudio(  # type: ignore[no-untyped-call]
                base_url=url, api_key=token, httpx_client=http_client, max_retries=MAX_RETRIES
            )
            yield Server(url, client, http_client)
    except (ApiError, ParsingError, httpx.HTTPError, json.JSONDecodeError) as error:
        # The SDK's error has the response's headers and body, so no traceback may show it.
        raise DaerError(_format_request_error(url, error)) from None


def _format_request_error(url: str, error: Exception) -> str:
    if isinstance(error, httpx.HTTPError):
        cause = _redact_tokens(f"{type(error).__name__}: {error}")
        return f"{url} cannot be reached ({cause}); check the URL and the server, then sync again"
    if not isinstance(error, ApiError) or error.status_code == httpx.codes.OK:
        return f"{url} does not respond as Label Studio does; check the URL and the server"
    if error.status_code == httpx.codes.UNAUTHORIZED:
        return (
            f"{TOKEN_VARIABLE} is expired or invalid ({_format_detail(error)}); "
            f"set it to a new token from {url}/user/account"
        )
    if location := (error.headers or {}).get("location"):
        return f"{url} redirects to {_redact_tokens(location)}; give the server's own URL"
    return f"{url} returns HTTP {error.status_code} ({_format_detail(error)})"


def _format_detail(error: ApiError) -> str:
    body = error.body
    if isinstance(body, dict):
        body = body.get("validation_errors") or body.get("detail") or body
    return " ".join(_redact_tokens(str(body)).split())[:_MAX_DETAIL_LENGTH]


def _redact_tokens(text: str) -> str:
    """A proxy's or a debugging server's error page may quote the request."""
    token = re.escape(os.environ[TOKEN_VARIABLE].strip())
    return re.sub(f"{token}|{_JSON_WEB_TOKEN}", "[token]", text)
