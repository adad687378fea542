"""Records that are checked when they are made or read, and stored as plain JSON."""

import json
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError

from uqmed.errors import InputError
from uqmed.files import whole_file

LARGEST = float(np.finfo(np.float32).max)  # that a network can compute with


def rounded(values: Any) -> np.ndarray:
    """Seven digits keep files small. Rounding at once means that saving changes no result."""
    array = np.asarray(values, dtype=float)
    return np.array([float(f"{value:.7g}") for value in array.ravel().tolist()]).reshape(array.shape)


def _finite(values: Any) -> np.ndarray:
    if not (np.abs(array := rounded(values)) <= LARGEST).all():
        raise ValueError("must hold finite numbers")
    return array


Array = Annotated[np.ndarray, BeforeValidator(_finite), PlainSerializer(np.ndarray.tolist)]


def require_shapes(record: object, **shapes: tuple[int, ...]) -> None:
    """For validators: NumPy would broadcast an array of another shape, or fail far from the file."""
    for name, shape in shapes.items():
        if (found := np.shape(getattr(record, name))) != shape or 0 in shape:
            raise ValueError(f"{name} has the shape {found}, which does not fit the other entries")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)


class Settings(Record):
    """A record that users fill in, so that a bad value gives an ``InputError``. ``None`` leaves a setting open."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            raise InputError(_first_problem(error)) from None

    def after(self, earlier: Self | None) -> Self:
        """With ``earlier``'s value for each setting that was left open."""
        return self if earlier is None else earlier.model_copy(update=self.model_dump(exclude_unset=True))


class StoredFile(Record):
    """A record with a file of its own, which carries a format version."""

    newest_version: ClassVar[int] = 1
    indent: ClassVar[int | None] = None  # for a file that people read
    file_mode: ClassVar[int] = 0o666
    format_version: int = 1

    @classmethod
    def upgraded(cls, content: dict[str, Any]) -> dict[str, Any]:
        """A file of an older format as the newest."""
        return content

    def write(self, path: Path) -> None:
        with whole_file(path) as partial:
            partial.touch(self.file_mode)
            partial.write_text(self.model_dump_json(indent=self.indent), encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig"))
            version = content["format_version"]
            if not version > cls.newest_version:
                newest = content if version == cls.newest_version else cls.upgraded(content)
                return cls.model_validate(newest | {"format_version": cls.newest_version})
        except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
            cause = _first_problem(error) if isinstance(error, ValidationError) else repr(error)
            raise InputError(
                f"{path} is damaged or was not written by uqmed: {cause} Restore it from a copy."
            ) from None
        raise InputError(
            f"{path} has format version {version}, and this uqmed reads up to {cls.newest_version}. Upgrade uqmed."
        )


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    name, demand = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Input ")
    if problem["type"] == "value_error":
        demand = demand.removeprefix("Value error, ").removesuffix(".")
        return f"{name}: {demand}." if name else f"{demand}."
    return f"{name}: {demand}, got {problem['input']!r:.60}."
