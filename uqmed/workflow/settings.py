"""The type and the default of each setting. MONAI passes options on as they were typed."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import torch
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from uqmed.calibration import Guarantee, TriageRule
from uqmed.engines.fitting import TrainingSettings
from uqmed.errors import InputError
from uqmed.io.scan import Limits
from uqmed.processes import device_count

Stage = Literal["train", "fit", "calibrate", "evaluate", "infer"]
STAGES = get_args(Stage)
Auto = Literal["auto"]
_LONGEST_NAME = 255  # bytes


def _folder(value: Any) -> Any:
    # MONAI's command reads 2024_01 as the number 202401, so a number is trusted only where such a folder exists.
    if isinstance(value, Path) or (type(value) is int and Path(str(value)).is_dir()):
        value = str(value)
    if not isinstance(value, str):
        raise ValueError("was not read as text, so write ./ before its name")
    if any(len(os.fsencode(part)) > _LONGEST_NAME for part in Path(value).parts):
        raise ValueError("holds a name that is too long for a file")
    return value


def _names(value: Any) -> Any:
    names = value if isinstance(value, list | tuple) else str(value).strip("[]").split(",")
    return [name for name in (str(name).strip(" '\"") for name in names) if name]


Folder = Annotated[str, BeforeValidator(_folder)]
Text = Annotated[str, Field(coerce_numbers_to_str=True)]
Names = Annotated[list[Text], BeforeValidator(_names)]
Stages = Annotated[list[Stage], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class RunSettings(TrainingSettings):
    """What every bundle takes, beside the settings of ``Guarantee`` and ``TriageRule``.

    Args:
        dataset_dir: The data, in any of the layouts that the manual lists.
        output_dir: Where everything is written.
        ckpt_dir: The model to start from: a model folder, a model in MLflow, or ``shipped``.
        prediction_dir: A folder of stored predictions, named after the cases.
        bundle_root: The bundle's folder, for MONAI's own command.
        structures: The structures to judge, as in ``liver,spleen``. By default all.
        lesions: The structures that are counted piece by piece.
        contrast: The images to take from a BIDS folder, as in ``T1w,FLAIR``.
        label_contrast: The image to predict there.
        stages: With MONAI's own command: a stage, or a list of them.
        split: ``all`` gives ``calibrate`` or ``evaluate`` every row. A split's name takes only its rows.
        overwrite: Replaces trained weights. For ``infer``, it moves another model's results to ``earlier/``.
        device: ``auto`` takes CUDA where there is one. Or PyTorch's name for a device, such as ``cpu`` or ``cuda:1``.
        distributed: Set by the overlay ``multi_gpu_train``.
        note: A sentence for the report.
        tracking_uri: MLflow's store. By default ``MLFLOW_TRACKING_URI``, else ``output_dir/mlflow.db``.
        experiment: MLflow's experiment.
        share_private: Whether a tracking server also gets paths, the tables and the report.
        max_voxels: The largest volume that is read, with all its channels.
        max_pixels: The largest picture.
        max_table_bytes: The largest table, or other file of text.
        memory_gb: The memory that a case may take. By default the machine's.
        compare: In an overlay: what ``uqmed compare`` runs.
    """

    dataset_dir: Folder | None = None
    output_dir: Folder = "uqmed_run"
    ckpt_dir: Folder | None = None
    prediction_dir: Folder | None = None
    bundle_root: Folder = "."
    structures: Names | None = None
    lesions: Names | None = None
    contrast: Names | None = None
    label_contrast: str | None = None
    stages: Stages = Field(default=["infer"], min_length=1)
    split: Literal["all", "train", "val", "calibration", "test"] | None = None
    overwrite: bool = False
    device: str = "auto"
    distributed: bool = False
    note: Text = ""
    tracking_uri: str | None = None
    experiment: Text = "uqmed"
    share_private: bool = False
    max_voxels: PositiveInt = Limits.max_voxels
    max_pixels: PositiveInt = Limits.max_pixels
    max_table_bytes: PositiveInt = Limits.max_table_bytes
    memory_gb: PositiveFloat | None = None
    compare: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)


class MethodSettings(BaseModel):
    """The options of a bundle's ``method``. One that is not given has the method's own default.

    Args:
        layers: The variational ones: ``first``, ``last``, ``both``, or a list of names.
        scheme: What happens to the other layers: ``frozen``, ``trainable``, or ``joint`` training from new weights.
        samples: How many weight samples or augmented passes are drawn.
        sample_seed: The seed of what a method draws when it predicts.
        sigma: The spread of variational weights, as a share of their size. By default it is chosen on ``val``.
        use_mean: Takes the answer from the method's mean probabilities, in place of the frozen network's.
        cap: ``small``, or the ``paper``'s.
        use_features: Whether a cap also reads the network's last feature maps.
    """

    layers: str | list[str] | None = None
    scheme: str | None = None
    samples: PositiveInt | None = None
    sample_seed: NonNegativeInt | None = None
    sigma: PositiveFloat | None = None
    use_mean: bool | None = None
    cap: str | None = None
    use_features: bool | None = None


class BundleSettings(BaseModel):
    """What a bundle takes where its configs name it. Those without a default here have it there.

    Args:
        save_images: Whether ``evaluate`` writes maps too, with the label.
        write_dicom: Whether DICOM input also gives DICOM objects.
        write_rtstruct: Whether those include an RTSTRUCT.
        write_probability: Whether over 8 structures get maps of their probability.
        num_workers: Processes that augment in training, or that share the cases of stored masks and probabilities.
        fit_split: The patients that a method is fitted on: ``train``, or ``val`` where the network has overfitted.
        weight_decay: Of a network's training.
        identity_weight: BayesCap's λ, which holds the cap's own mean to the network's output.
        final_identity_weight: Its value at the end of ``fit``. By default it stays constant.
        error_focus: The power of σ by which BayesCap's loss weights each voxel.
        max_epochs: Of ``train``. It bounds ``fit`` too.
        fit_epochs: Of ``fit``.
        steps_per_epoch: Of training.
        max_training_cases: More are thinned out evenly.
        batch_size: Of training, in each process.
        patch_size: Larger images are trained on in patches of this side.
        roi_size: The side of a 3D network's sliding windows.
        learning_rate: Of ``train``.
        fit_learning_rate: Of ``fit``.
        flips_and_turns: The chance of a flip, and of a turn by 90°, in training.
        width: The channels of the network's first level.
        levels: Of the U-Net.
        stem_kernel: The side of the first convolution's kernel.
        stem_stride: The stride of the first convolution.
        task: ``segmentation`` or ``regression``.
        predictions: What stored files hold: ``labels``, ``probabilities`` or an ``image``.
        degradation: What is to be undone.
        in_channels: The modalities, or a picture's colours.
        spatial_dims: Those of the network: 2 or 3.
        classes: With the background.
        class_names: In the order of the network's outputs.
        multi_label: Whether a case can have several classes, or none.
        eight_bit: Whether images keep the brightness of values from 0 to 255.
        image_side: The side that images are resized to.
        pixdim: The spacing in mm that scans are resampled to.
    """

    save_images: bool = False
    write_dicom: bool = True
    write_rtstruct: bool = False
    write_probability: bool = False
    num_workers: NonNegativeInt = 0
    fit_split: Literal["train", "val"] = "train"
    weight_decay: float = 0.01
    identity_weight: float = 10000.0
    final_identity_weight: float | None = None
    error_focus: float = 1.5
    max_epochs: PositiveInt
    fit_epochs: PositiveInt
    steps_per_epoch: PositiveInt
    max_training_cases: PositiveInt
    batch_size: PositiveInt
    patch_size: PositiveInt | list[PositiveInt]
    roi_size: PositiveInt | list[PositiveInt] | None
    learning_rate: PositiveFloat
    fit_learning_rate: PositiveFloat | None
    flips_and_turns: float = Field(ge=0, le=1)
    width: PositiveInt
    levels: Annotated[int, Field(ge=3, le=7)] | Auto | None
    stem_kernel: PositiveInt
    stem_stride: PositiveInt
    task: Literal["auto", "regression", "segmentation"]
    predictions: Literal["auto", "image", "labels", "probabilities"]
    degradation: Literal["super_resolution", "motion_blur", "inpainting", "pairs"] | None
    in_channels: NonNegativeInt | Auto
    spatial_dims: Annotated[int, Field(ge=2, le=3)] | Auto
    classes: Annotated[int, Field(ge=2, le=256)] | Auto
    class_names: list[Text] | Auto
    multi_label: bool | Auto
    eight_bit: bool | Auto
    image_side: Annotated[int, Field(ge=17)] | Auto  # below it, batch norm would see a single pixel
    pixdim: Auto | Annotated[list[PositiveFloat], Field(min_length=2, max_length=3)] | None


CALIBRATION_FIELDS = Guarantee.model_fields | TriageRule.model_fields
FIELDS = BundleSettings.model_fields | MethodSettings.model_fields | CALIBRATION_FIELDS | RunSettings.model_fields


def converted(name: str, value: Any, default: Any = None) -> Any:
    """The value in its setting's type, or else in that of ``default``: ``false`` is no text, and ``1e-3`` a number."""
    value = None if value in ("null", "none", "None") else value
    if is_expression(value) or (isinstance(value, dict) and name != "compare"):
        return value
    if name in FIELDS and not (value is None and name in CALIBRATION_FIELDS):
        kind: Any = FIELDS[name].rebuild_annotation()
    elif isinstance(default, bool | int | float | str) and not is_expression(default):
        kind = type(default)
    else:
        return value
    if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
        raise InputError(f"--{name} needs a value.")
    try:
        return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except ValidationError as error:
        demand = error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")
        raise InputError(f"--{name} {demand}, got {value!r:.80}.") from None


def is_expression(value: Any) -> bool:
    """Whether MONAI would evaluate it or look it up."""
    return isinstance(value, str) and value.startswith(("$", "@", "%"))


def is_plain(value: Any) -> bool:
    """Whether MONAI would take it as it is, and build or run nothing."""
    if isinstance(value, list):
        return all(map(is_plain, value))
    return not (isinstance(value, dict) or is_expression(value))


def chosen_device(name: str) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, ValueError):
        device = None
    if device is None or str(device) != name:  # PyTorch wraps a large index around
        raise InputError(f"Unknown device {name!r}. Give auto, or PyTorch's name for one, such as cpu or cuda:1.")
    if device.type == "cpu":
        return "cpu"
    if (device.index or 0) >= (count := device_count(device.type)):
        raise InputError(
            f"--device {name} was asked for, but PyTorch finds {count} of that kind. "
            f"Use --device cpu, or install a build of PyTorch for {device.type}."
        )
    if device.type == "mps":
        raise InputError("The device mps has no float64, in which uqmed adds up its sums. Use --device cpu.")
    return name
