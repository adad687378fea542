"""``uqmed demo``."""

from pathlib import Path

from uqmed.cli.run import run
from uqmed.demo import write_cohort
from uqmed.errors import InputError
from uqmed.files import whole_file

_BUNDLE = "mri_t1_t2_bayescap"
_NOTE = "The demo's data is simulated from the ICBM152 templates. Its figures say nothing about real patients."
_MARK = "SIMULATED.txt"


def demo(output_dir: Path) -> None:
    """Run every stage on a simulated cohort, and then infer on new scans, of which two are unusual."""
    folder = output_dir.absolute()
    data = folder / "data"
    if not (data / _MARK).exists() and any((folder / name).exists() for name in ("data", "models", "new")):
        raise InputError(f"{folder} holds files that the demo would replace. Choose another --output_dir.")
    print(f"Simulating T1 and T2 brain slices in {data}.", flush=True)
    with whole_file(data / _MARK) as partial:
        partial.write_text(_NOTE + "\n")
    write_cohort(data)
    shared = {"note": _NOTE, "tracking_uri": f"sqlite:///{folder / 'mlflow.db'}"}
    training = {"max_epochs": 30, "fit_epochs": 20, "width": 8, "batch_size": 4, "overwrite": True}
    run(_BUNDLE, "all", dataset_dir=str(data / "labelled"), output_dir=str(folder), **training, **shared)
    print("\nNow six new scans, without labels.", flush=True)
    models, results = folder / "models", folder / "new"
    run(_BUNDLE, "infer", dataset_dir=str(data / "new"), output_dir=str(results), ckpt_dir=str(models), **shared)
    print(f"The report on the simulated test patients: {folder / 'report.html'}")
