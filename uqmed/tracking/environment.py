"""MLflow's switches, which it takes from the environment only."""

import logging
import os


def configure_mlflow() -> None:
    """Make MLflow silent, quick to give up, and unwilling to call home. Call this before using MLflow."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # The link that MLflow prints when a run ends includes the URI's password.
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "5")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    # A pooled connection would go on writing to a database that has been moved or deleted.
    os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
    level = os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    # MLflow reads that variable on import, which may be past.
    logging.getLogger("mlflow").setLevel(level.upper())
