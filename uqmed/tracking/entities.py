"""What a run takes in and gives out, in plain values, so that describing it does not import MLflow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

MODEL_NAME = "model"  # as in runs:/RUN/model
DIGEST = "model"  # the setting that holds a model's digest, as the column of cases.csv does


@dataclass(frozen=True)
class DataSet:
    name: str
    digest: str
    use: str  # MLflow's "context"
    counts: Mapping[str, int]


@dataclass(frozen=True)
class Column:
    name: str
    kind: str = "string"
    required: bool = False


@dataclass(frozen=True)
class PackedModel:
    """A model for ``mlflow.pyfunc``.

    Attributes:
        write: Puts its files into a folder.
        loader: The module whose ``_load_pyfunc`` opens that folder.
        options: What ``predict`` takes as ``params``, with the defaults.
        loading_options: What ``load_model`` takes as ``model_config``, with the defaults.
    """

    digest: str
    description: Sequence[str]
    settings: Mapping[str, object]
    write: Callable[[Path], None]
    loader: str
    inputs: Sequence[Column]
    outputs: Sequence[Column]
    example: Mapping[str, str]
    options: Mapping[str, str]
    loading_options: Mapping[str, str]
    requirements: Sequence[str]
