"""Loading a model once and running it on one image after another."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pandas as pd
from monai.inferers import Inferer, SimpleInferer
from torch import Tensor, nn

from uqmed import api, io
from uqmed.bundle_folders import bundle_names
from uqmed.data import Case, LoadedCase, load_case
from uqmed.data.load import around_position
from uqmed.datasets import CaseReader, ClassReader, DegradedReader, StoredReader
from uqmed.datasets.degraded import read_holes
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError
from uqmed.inferers import Windows
from uqmed.io.outputs import in_memory, on_grid_of
from uqmed.io.refusals import check_affine, check_finite
from uqmed.io.scan import Scan
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import assess
from uqmed.model.folder import read_manifest
from uqmed.pipeline.kinds import Back, as_scan, channels_last
from uqmed.results.maps import write_alone
from uqmed.tracking.fetching import FetchedModel, is_model_uri
from uqmed.workflow.opening import open_job
from uqmed.workflow.settings import chosen_device


@dataclass(frozen=True, eq=False, kw_only=True)
class CaseResult:
    """The maps are of the input's kind and on its grid. The rest is as in ``Result``, for one case.

    Super-resolution gives maps on a finer grid with the input's field of view.
    A classifier gives arrays in place of maps, and its answer and its set by name.
    """

    prediction: Any
    uncertainty: Any
    lower: Any = None
    upper: Any = None
    probability: Any = None
    expected_quality: float | None
    shift_p: float | None
    decision: str
    reason: str
    caveat: str
    volumes: dict[str, float]
    structures: pd.DataFrame | None = None
    lesions: pd.DataFrame | None = None
    classes: list[str] | None = None
    class_set: list[str] | None = None


class Pipeline:
    """A model with its preprocessing.

    Args:
        folder: A model folder. Without it, the weights that came with ``bundle``. Or a model in the store that
            ``MLFLOW_TRACKING_URI`` names, as ``runs:/…`` or ``models:/…``, which brings its bundle.
        bundle: The bundle that made the model, by name or folder. uqmed's own are found without it.
        network: In place of a bundle, for a model from ``Model.save``: a network of the same architecture.
        preprocessing: With ``network``, a MONAI transform of ``{"image": MetaTensor}`` shaped (channel, i, j, k).
        window: With ``network``, the inferer that ``attach`` was given, if any.

    Example:
        >>> pipeline = uqmed.Pipeline("run/models")
        >>> result = pipeline(SimpleITK.ReadImage("t1.nii.gz"))
        >>> SimpleITK.WriteImage(result.uncertainty, "uncertainty.nii.gz")
    """

    def __init__(
        self,
        folder: str | Path | None = None,
        *,
        bundle: str | Path | None = None,
        network: nn.Module | None = None,
        preprocessing: Callable[[dict[str, Any]], Any] | None = None,
        window: Inferer | None = None,
        device: str = "auto",
    ) -> None:
        self.model: UncertaintyModel
        self._reader: CaseReader
        self._has_bundle = network is None
        if network is not None and folder is not None:
            self.model = api.load(folder, network, window=window).to(chosen_device(device))
            labels, dims = self.model.task.labels, len(self.model.manifest.input_shape) - 1
            if labels == "class":
                self._reader = ClassReader(preprocessing or dict, spatial_dims=dims)
                return
            if dims == 2:
                self.model.inferer.window = _BySlice(self.model.inferer.window or SimpleInferer())
            self._reader = CaseReader(preprocessing or dict, labels=labels)
            return
        if is_model_uri(folder) and bundle is None:
            self._fetched = FetchedModel(str(folder))
            folder, bundle = None, self._fetched.folder
        made_by = read_manifest(Path(folder)).bundle if folder else ""
        if bundle is None and made_by not in bundle_names():
            raise InputError(
                "A model folder holds weights, and no code. Pass bundle= with the bundle that made it"
                f"{f' ({made_by})' if made_by else ''}, or network= for a model that was saved from Python."
            )
        ckpt_dir = str(folder if is_model_uri(folder) else Path(folder).absolute()) if folder else "shipped"
        job = open_job(str(bundle or made_by), "infer", ckpt_dir=ckpt_dir, device=device)
        self.model, self._reader = job.ready_model(), job.get("reader")

    def __call__(
        self,
        image: Any = None,
        *,
        prediction: Any = None,
        folds: Sequence[str | Path] = (),
        mask: Any = None,
        affine: np.ndarray | None = None,
        position: Sequence[float] | None = None,
        site: str | None = None,
        output_dir: str | Path | None = None,
    ) -> CaseResult:
        """Run one image.

        Args:
            image: A path, or a list of one for each modality; a NumPy array; a ``MetaTensor``; or a SimpleITK,
                nibabel or itk image. A model of stored masks alone needs none.
            prediction: For a model of stored predictions: a path, or an image in memory. ``folds`` are further paths.
            mask: For inpainting: a path, or an image in memory, that is 0 outside the holes.
            affine: From a NumPy volume's (i, j, k) to RAS millimetres. Without it the axes are taken as RAS, and
                the voxels as the model's own size.
            position: Of a nodule, in LPS millimetres.
            output_dir: For a path: where the maps are written, so that they come back as paths. Without it they
                come back as nibabel images, or for a picture as arrays. If the folder holds other maps, or corrected
                ones, the new ones go to a folder below it.
        """
        case = Case("image", "image", (), site=site, has_image=image is not None, folds=tuple(map(Path, folds)))
        if (prediction is None) == isinstance(self._reader, StoredReader) or (image is None and prediction is None):
            raise InputError("Pass an image, and prediction= if and only if the model is one of stored predictions.")
        if (mask is None) == (isinstance(self._reader, DegradedReader) and self._reader.takes_mask):
            raise InputError("Pass mask=, which is 1 in the holes, if and only if the model is one for inpainting.")
        first = prediction if image is None else image
        if isinstance(first, str | Path | list):
            case = replace(case, images=tuple(map(Path, first if isinstance(first, list) else [first])))
            scan = load_case(case, labels=None, limits=self._reader.limits).image
            back: Back | None = None
        elif output_dir is not None:
            raise InputError("output_dir goes with a path. An image in memory gives images in memory.")
        else:
            scan, back = self._as_scan(first, affine, self._channels(of_prediction=image is None))
        if isinstance(self._reader, DegradedReader):
            sample = self._reader.of_scan(case, *self._holes(mask, scan, affine))
        else:
            sample = self._sample(case, around_position(scan, position), prediction, affine)
        result = assess(self.model, sample).result

        tensors = result.maps if sample.units is None else sample.units.undo_all(result.maps)
        maps: dict[str, Any] = {name: values[0].cpu().numpy() for name, values in tensors.items()}
        if result.prediction.ndim > 2:  # else there are no voxels to place
            part, grid = sample.scan or scan, sample.grid or scan
            placed = ((name, io.paste(values, part, grid)) for name, values in maps.items())
            back = back or partial(_in_memory, scan=grid)
            maps = (
                _written(Path(output_dir), placed, grid) if output_dir else {name: back(each) for name, each in placed}
            )
        tables: dict[str, Any] = {"structures": result.structures, "lesions": result.lesions}
        return CaseResult(
            **maps,
            expected_quality=None if result.expected_quality is None else float(result.expected_quality[0]),
            shift_p=None if result.shift_p is None else float(result.shift_p[0]),
            decision=result.decision[0],
            reason=result.reason[0],
            caveat=result.caveat,
            volumes={name: float(volume[0]) for name, volume in result.volumes.items()},
            **{
                name: table.drop(columns="case", errors="ignore") for name, table in tables.items() if table is not None
            },
            classes=result.classes[0] if result.classes else None,
            class_set=result.class_sets[0] if result.class_sets else None,
        )

    def _channels(self, *, of_prediction: bool) -> int:
        reader, channels = self._reader, self.model.manifest.input_shape[0]
        if isinstance(reader, StoredReader):
            return channels - reader.in_channels if of_prediction else reader.in_channels or 1
        return channels - (isinstance(reader, DegradedReader) and reader.takes_mask)

    def _as_scan(self, image: Any, affine: np.ndarray | None, channels: int) -> tuple[Scan, Back]:
        scan, back = as_scan(image, channels, affine, swap_pictures=self._has_bundle)
        has_spacing = affine is not None or not isinstance(image, np.ndarray)
        scan = replace(scan, array=np.array(scan.array, np.float32, order="C"), has_spacing=has_spacing)
        check_finite(Path("The image"), scan.array)
        check_affine(Path("The image"), scan.affine)
        return scan, back

    def _sample(self, case: Case, loaded: LoadedCase, prediction: Any, affine: np.ndarray | None) -> Sample:
        reader = self._reader
        reader.require_image(case)
        if not isinstance(reader, StoredReader):
            return reader.sample_of(case, loaded)
        if isinstance(prediction, str | Path):
            return reader.sample_of(replace(case, prediction=Path(prediction)), loaded)
        stored = self._beside(loaded.grid, "The prediction", prediction, affine, self._channels(of_prediction=True))
        if reader.predictions == "image":
            return reader.with_image(case, loaded, stored)
        return reader.with_segmentation(case, loaded, in_memory(stored, reader.structures))

    def _holes(self, mask: Any, scan: Scan, affine: np.ndarray | None) -> tuple[Scan, np.ndarray | None]:
        if isinstance(mask, str | Path):
            return read_holes(Path(mask), scan, self._reader.limits)
        return scan, None if mask is None else self._beside(scan, "The mask", mask, affine, 1).array[0] != 0

    def _beside(self, grid: Scan, name: str, image: Any, affine: np.ndarray | None, channels: int) -> Scan:
        """A further image in memory. An array lies as the first image does."""
        own = (grid.affine if affine is None else affine) if isinstance(image, np.ndarray) else None
        return on_grid_of(Path(name), self._as_scan(image, own, channels)[0], grid)


class _BySlice(Inferer):
    """Lays a 2D network's own window over each slice."""

    def __init__(self, window: Inferer) -> None:
        self.window = window

    def __call__(self, inputs: Tensor, network: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return Windows(2)(inputs, lambda slices: self.window(slices, network))


def _written(output_dir: Path, maps: Iterable[tuple[str, np.ndarray]], scan: Scan) -> dict[str, Path]:
    files: dict[str, str] = {}

    def write(folder: Path) -> None:
        files.update({name: io.write_map(folder / name, values, scan).name for name, values in maps})

    folder = write_alone(output_dir, write)
    return {name: folder / file for name, file in files.items()}


def _in_memory(maps: np.ndarray, scan: Scan) -> Any:
    values = channels_last(maps)
    return values if scan.is_picture else nibabel.Nifti1Image(values, scan.affine)
