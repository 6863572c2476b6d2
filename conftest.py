"""No test reports usage, or can reach a real AWS account."""

import gc
import os
import signal

from hypothesis import HealthCheck, settings

os.environ.update(
    DAGSTER_DISABLE_TELEMETRY="1",
    DVC_NO_ANALYTICS="1",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
)
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)

# As in the `daer` command: at the default, collections among the libraries' objects take seconds.
gc.set_threshold(200_000)

# Processes that tests interrupt would inherit a background job's deafness to Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("DAER_TEST_EXAMPLES", 60)),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
