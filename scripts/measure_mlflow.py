"""Whether a logged model, loaded or behind `mlflow models serve`, gives the rows of the stage infer.

python scripts/measure_mlflow.py DATA
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import Request, urlopen

import mlflow
import numpy as np
import pandas as pd

from uqmed.cli.run import run
from uqmed.data import Case, find_cases

# Each bundle's data, the stage that makes its model, and its settings.
BUNDLES = {
    "mri_t1_t2_bayescap": ("ixi", "calibrate", {"ckpt_dir": "shipped", "split": "all"}),
    "isic_lesion_vvl": ("isic", "calibrate", {"ckpt_dir": "shipped", "split": "all"}),
    "stored_predictions": ("openkbp/predicted.csv", "all", {}),
}
LABELLED, NEW = 30, 12


def table_of(cases: Sequence[Case]) -> pd.DataFrame:
    rows = [{"image": case.images[0], "label": case.labels[0], "prediction": case.prediction} for case in cases]
    return pd.DataFrame(rows).dropna(axis=1).astype(str)


@contextmanager
def served(uri: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", uri, "--env-manager", "local", "--host", "127.0.0.1"]
    server = subprocess.Popen([sys.executable, "-m", *command, "--port", str(port)], start_new_session=True)
    try:
        while server.poll() is None:
            with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/ping", timeout=5):
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/invocations"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def differences(found: pd.DataFrame, written: pd.DataFrame) -> str:
    """The file keeps seven digits."""
    numbers = written.select_dtypes(float).dropna(axis=1, how="all").columns
    texts = written.columns.difference([*numbers, "folder"])
    is_close = np.isclose(found[numbers].astype(float), written[numbers], rtol=1e-6, atol=0, equal_nan=True)
    is_same = found[texts].astype(object).fillna("") == written[texts].astype(object).fillna("")
    return f"{(~is_close).sum() + (~is_same).sum().sum()} of {is_close.size + is_same.size} cells differ"


def measure(bundle: str, data: Path, folder: Path) -> str:
    place, stage, settings = BUNDLES[bundle]
    cases = [case for case in find_cases(data / place, labelled=True).cases if case.split in (None, "test")]
    new = table_of(cases[-NEW:]).drop(columns="label")
    table_of(cases[:LABELLED]).to_csv(folder / "labelled.csv", index=False)
    new.to_csv(folder / "new.csv", index=False)
    with tempfile.TemporaryDirectory() as output:
        run(bundle, stage, dataset_dir=str(folder / "labelled.csv"), output_dir=output, experiment=bundle, **settings)
        run(bundle, "infer", dataset_dir=str(folder / "new.csv"), output_dir=output)
        written = pd.read_csv(Path(output) / "cases.csv")
    (logged,) = mlflow.search_runs(experiment_names=[bundle], output_format="list")
    version = mlflow.register_model(f"runs:/{logged.info.run_id}/model", bundle).version  # type: ignore[union-attr]
    mlflow.MlflowClient().set_registered_model_alias(bundle, "champion", version)
    loaded = mlflow.pyfunc.load_model(uri := f"models:/{bundle}@champion").predict(new)
    with served(uri) as address:
        body = json.dumps({"dataframe_records": new.to_dict("records")}).encode()
        with urlopen(Request(address, body, {"Content-Type": "application/json"})) as answer:
            sent = pd.DataFrame(json.load(answer)["predictions"])
    return f"{bundle}: loaded, {differences(loaded, written)}; served, {differences(sent, written)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data.absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db", MLFLOW_DISABLE_TELEMETRY="true")
        lines = [measure(bundle, data, Path(folder)) for bundle in BUNDLES]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
