"""MLflow's own switches and errors."""

import logging
import os

from uqmed.errors import chain_of


def configure_mlflow() -> None:
    """Make MLflow silent, quick to give up, and unwilling to call home. It takes switches from the environment only."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # that link includes the URI's password
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "5")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_RESPECT_RETRY_AFTER_HEADER", "false")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    # A pooled connection would go on writing to a database that has been moved or deleted.
    os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
    # MLflow reads this variable on import, which may be past.
    logging.getLogger("mlflow").setLevel(os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING").upper())


def kind_of_failure(error: BaseException) -> str:
    """Name the system's error, or else MLflow's code. Its messages hold the URI with the password."""
    cause = next((one for one in chain_of(error) if isinstance(one, TimeoutError) or getattr(one, "errno", None)), None)
    return type(cause).__name__ if cause else getattr(error, "error_code", type(error).__name__)
