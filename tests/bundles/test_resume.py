import threading

import pytest
import torch
from filelock import FileLock

from tests.cohorts import write_pictures
from uqmed.handlers import Schedule
from uqmed.model.folder import ModelFolder

pytestmark = pytest.mark.usefixtures("without_figures", "without_mlflow")

MRI = {
    "max_epochs": 4,
    "width": 4,
    "val_interval": 1,
    "fit_views": 2,
    "batch_size": 4,
    "patch_size": 16,
    "stages": ["train", "fit"],
}
ISIC = {"max_epochs": 3, "filters": [4, 8], "image_size": [16, 16], "batch_size": 4, "sigma": 0.1, "scheme": "joint"}
ISIC |= {"stages": ["train", "fit"]}


def kill_at(monkeypatch, step):
    """Stop the job as Ctrl-C does, before its step of this number."""
    steps, original = iter(range(1, 10**6)), Schedule._set

    def counted(self, engine):
        if (number := next(steps)) == step:
            raise KeyboardInterrupt
        counted.steps = number
        original(self, engine)

    counted.steps = 0
    monkeypatch.setattr(Schedule, "_set", counted)
    return counted


def assert_same_weights(first, second):
    first, second = (ModelFolder.read(folder / "models") for folder in (first, second))
    torch.testing.assert_close((first.network, first.uncertainty), (second.network, second.uncertainty), rtol=0, atol=0)


@pytest.mark.parametrize("bundle", ["mri_t1_t2_bayescap", "isic_lesion_vvl"])
def test_training_killed_again_and_again_ends_with_the_same_weights(run, tmp_path, monkeypatch, bundle):
    data, settings = write_pictures(tmp_path / "data", (16, 16)), MRI if "mri" in bundle else ISIC
    with monkeypatch.context() as patch:
        whole = kill_at(patch, None)
        run(bundle, "all", data, tmp_path / "whole", **settings)
    an_epoch = whole.steps // (2 * settings["max_epochs"])
    # In train's third epoch, in fit's first, and in fit's last.
    for epochs in (2, settings["max_epochs"] - 2, settings["max_epochs"] - 1):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Interrupted"):
            kill_at(patch, epochs * an_epoch + 2)
            run(bundle, "all", data, tmp_path / "broken", **settings)
    rest = kill_at(monkeypatch, None)
    run(bundle, "all", data, tmp_path / "broken", **settings)
    assert rest.steps == an_epoch
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    assert not (tmp_path / "broken" / ".unfinished").exists()
    with pytest.raises(SystemExit, match="--overwrite true"):
        run(bundle, "all", data, tmp_path / "broken", **settings)


def test_other_settings_start_anew_and_may_not_replace_the_network(run, tmp_path, monkeypatch):
    data = write_pictures(tmp_path / "data")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        kill_at(patch, 14)
        run("isic_lesion_vvl", "all", data, tmp_path / "run", **ISIC)
    with pytest.raises(SystemExit, match="--overwrite true"):
        run("isic_lesion_vvl", "all", data, tmp_path / "run", **ISIC, learning_rate=0.1)
    steps = kill_at(monkeypatch, None)
    run("isic_lesion_vvl", "all", data, tmp_path / "run", **ISIC, learning_rate=0.1, overwrite=True)
    assert steps.steps == 18


def test_a_second_job_waits_for_the_first(run, tmp_path, capsys):
    data, held, events = write_pictures(tmp_path / "data"), threading.Event(), []

    def first_job():
        with FileLock(tmp_path / "run" / ".job.lock"):
            held.set()
            while "Waiting" not in "".join(capsys.readouterr()):
                threading.Event().wait(0.05)
            events.append(sorted(path.name for path in (tmp_path / "run").iterdir()))

    threading.Thread(target=first_job, daemon=True).start()
    held.wait()
    run("isic_lesion_vvl", "train", data, tmp_path / "run", **ISIC)
    assert events == [[".job.lock"]]
    assert (tmp_path / "run" / "models" / "model.pt").exists()


def test_mended_labels_start_training_anew(run, tmp_path, monkeypatch):
    data = write_pictures(tmp_path / "data", (16, 16))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        kill_at(patch, 8)
        run("isic_lesion_vvl", "train", data, tmp_path / "run", **ISIC)
    (data / "m0_0.png").write_bytes((data / "m1_0.png").read_bytes())
    steps = kill_at(monkeypatch, None)
    run("isic_lesion_vvl", "train", data, tmp_path / "run", **ISIC)
    assert steps.steps == 9
