"""Which model a job starts from, and when it may replace one."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from uqmed import processes
from uqmed.calibration.shift import PATIENTS_TO_FLAG
from uqmed.calibration.state import Calibration
from uqmed.errors import InputError
from uqmed.files import whole_file
from uqmed.model.folder import (
    CALIBRATION_FILE,
    MANIFEST_FILE,
    NETWORK_FILE,
    UNCERTAINTY_FILE,
    Manifest,
    ModelFolder,
    digest,
    read_weights,
)
from uqmed.tracking.fetching import FetchedModel, is_model_uri
from uqmed.workflow.unfinished import Unfinished

_MAKING = ("train", "fit", "calibrate")


class ModelStore:
    """Holds the job's model as the last stage left it.

    Attributes:
        source: Where the model was read from, if from anywhere.
        origin: Which model this is, in words.
        fetched: The copy of a model that ``ckpt_dir`` names in an MLflow store.
    """

    def __init__(
        self,
        stages: Sequence[str],
        ckpt_dir: str | None,
        shipped: Path,
        target: Path,
        overwrite: bool,
        unfinished: Unfinished,
        tracking_uri: str | None = None,
    ) -> None:
        self.target = target
        self._unfinished, self._overwrite = unfinished, overwrite
        self.fetched = FetchedModel(str(ckpt_dir), tracking_uri, target.parent) if is_model_uri(ckpt_dir) else None
        self.source = self.fetched.folder / "models" if self.fetched else _source(stages[0], ckpt_dir, shipped, target)
        self.current = _read(self.source) if self.source else None
        self.origin = str(ckpt_dir if self.fetched else self.source)
        if self.source == shipped:
            self.origin = f"the weights that came with the bundle ({shipped})"
        self._making = [stage for stage in stages if stage in _MAKING]
        self._replaces = bool(self._making) and (target / NETWORK_FILE).exists()
        if self._replaces and not overwrite and self._loses_weights():
            raise InputError(
                f"{target} holds trained weights that {self._making[0]} would replace. "
                "Pass --overwrite true, or choose another --output_dir."
            )

    def _loses_weights(self) -> bool:
        if self._unfinished.has_claimed(digest(read_weights(self.target / NETWORK_FILE))):
            return False
        if self.current is None or "train" in self._making:
            return True
        if self.source != self.target and digest(read_weights(self.target / NETWORK_FILE)) != digest(
            self.current.network
        ):
            return True
        if not (self.target / UNCERTAINTY_FILE).exists():
            return False
        earlier = digest(read_weights(self.target / UNCERTAINTY_FILE))
        return "fit" in self._making or earlier != digest(self.current.uncertainty or {})

    @property
    def place(self) -> Path:
        """Where the model at hand was read from or made."""
        return self.source or self.target

    def _require_no_poorer(self, model: ModelFolder) -> None:
        if not (path := self.target / CALIBRATION_FILE).exists() or not model.calibration:
            return
        earlier, new = Calibration.read(path).thresholds, model.calibration.thresholds
        if earlier and new and new.patients < min(earlier.patients, PATIENTS_TO_FLAG):
            raise InputError(
                f"{self.target} is calibrated on {earlier.origin}, and {new.patients} are too few to take their place. "
                "Add patients, choose another --output_dir, or pass --overwrite true."
            )

    def keep(self, model: ModelFolder, stage: str) -> None:
        """Save a stage's result. An earlier model stays until the last stage has made its successor."""
        if stage == "calibrate" and not self._overwrite:
            self._require_no_poorer(model)
        self.current = model
        if processes.is_first() and (not self._replaces or stage == self._making[-1]):
            if stage != "calibrate":
                self._unfinished.claim(digest(model.network))
            if self.source == self.target and not (self.target / MANIFEST_FILE).exists():
                # The user's own checkpoint may hold an optimiser's state too.
                with whole_file(self.target / "brought.pt") as partial:
                    shutil.copyfile(self.target / NETWORK_FILE, partial)
            model.write(self.target)
            self.origin = str(self.target)


def _source(stage: str, ckpt_dir: str | None, shipped: Path, target: Path) -> Path | None:
    if ckpt_dir and ckpt_dir != "shipped":
        given = Path(ckpt_dir).expanduser().absolute()
        if not given.exists():
            raise InputError(f"--ckpt_dir {given} does not exist. Give the models folder of an earlier run.")
        if not (given / NETWORK_FILE).exists() and (given / "models" / NETWORK_FILE).exists():
            return given / "models"
        return given.parent if given.name == NETWORK_FILE else given
    if not ckpt_dir:
        if stage == "train":
            return None
        if (target / NETWORK_FILE).exists():
            return target
        if stage in _MAKING:
            raise InputError(
                f"{stage} needs a trained network, and {target} holds none. Run train first, "
                "or pass --ckpt_dir with a model folder, or --ckpt_dir shipped for the bundle's own weights."
            )
    if not (shipped / NETWORK_FILE).exists():
        raise InputError(
            f"There are no weights to run: neither {target} nor the bundle holds a model. "
            "Run the stages train, fit and calibrate first, or pass --ckpt_dir."
        )
    return shipped


def _read(source: Path) -> ModelFolder:
    return ModelFolder(read_weights(source), Manifest()) if source.is_file() else ModelFolder.read(source)
