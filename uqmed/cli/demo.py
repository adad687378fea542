"""``uqmed demo``."""

from pathlib import Path

from uqmed.cli.run import run
from uqmed.demo import FAILURES, write_abdomens, write_cohort
from uqmed.errors import InputError
from uqmed.files import whole_file

_NOTE = "The demo's {}. Its figures say nothing about real patients."
_MARK = "SIMULATED.txt"


def demo(output_dir: Path) -> None:
    """Judge simulated masks of named organs, and then train and judge a network that turns T1 slices into T2."""
    folder = output_dir.absolute()
    mark = folder / "data" / _MARK
    if not mark.exists() and any((folder / name).exists() for name in ("data", "models", "new", "organs")):
        raise InputError(f"{folder} holds files that the demo would replace. Choose another --output_dir.")
    with whole_file(mark) as partial:
        partial.write_text(_NOTE.format("data is simulated") + "\n")
    store = f"sqlite:///{folder / 'mlflow.db'}"
    _organs(folder / "data/organs", folder / "organs", store)
    _brains(folder / "data", folder, store)
    damaged = "; ".join(f"in {case} {words}" for case, (words, _) in FAILURES.items())
    print(
        "\nAll data was simulated. Open these in a browser:\n"
        f"  {folder / 'organs/new/report.html'}\n    The worklist for the new CTs. On purpose, {damaged}.\n"
        f"  {folder / 'report.html'}\n    The synthetic T2 of the test patients, with its uncertainty."
    )


def _organs(data: Path, output: Path, store: str) -> None:
    print(f"Part 1 of 2. Simulating abdominal CTs, and a network's masks of six organs, in {data}.", flush=True)
    write_abdomens(data)

    def stage(name: str, images: str, masks: str, **settings: object) -> None:
        places = {"dataset_dir": str(data / images), "prediction_dir": str(data / masks)}
        note = _NOTE.format("CTs and masks are simulated")
        run("stored_predictions", name, **places, note=note, tracking_uri=store, overwrite=True, **settings)

    stage("all", "labelled", "predictions", output_dir=str(output))
    print("\nNow twenty new CTs, without labels.", flush=True)
    stage("infer", "new", "new_predictions", output_dir=str(output / "new"), ckpt_dir=str(output / "models"))


def _brains(data: Path, output: Path, store: str) -> None:
    print(f"\nPart 2 of 2. Simulating T1 and T2 brain slices in {data}.", flush=True)
    write_cohort(data)

    def stage(name: str, images: str, **settings: object) -> None:
        note = _NOTE.format("data is simulated from the ICBM152 templates")
        run("mri_t1_t2_bayescap", name, dataset_dir=str(data / images), note=note, tracking_uri=store, **settings)

    training = {"max_epochs": 30, "fit_epochs": 20, "width": 8, "batch_size": 4, "overwrite": True}
    stage("all", "labelled", output_dir=str(output), **training)
    print("\nNow six new scans, without labels.", flush=True)
    stage("infer", "new", output_dir=str(output / "new"), ckpt_dir=str(output / "models"), overwrite=True)
