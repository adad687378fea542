"""Validation cases are looked at before and after the scales are fitted, and the network runs once."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from uqmed.datasets.sample import Sample
from uqmed.inferers import UncertaintyInferer
from uqmed.model.observing import Predicted

_LEAST = 2**12  # bytes; smaller arrays stay in memory


@dataclass(frozen=True)
class _Written:
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device | None  # a NumPy array has none


class KeptPredictions:
    """Holds unscaled predictions in a file without a name, which ends with the process.

    It takes at most half of the disk's free space. A case that finds no room is predicted again.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder or Path(tempfile.gettempdir())
        self._kept: dict[tuple[str, str], tuple[Any, ...]] = {}

    def __contains__(self, sample: Sample) -> bool:
        return (sample.case_id, sample.content) in self._kept

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._folder)

    def keep(self, sample: Sample, predicted: Predicted) -> None:
        with suppress(OSError):
            self._kept[sample.case_id, sample.content] = _mapped(tuple(predicted), self._write, {})

    def scaled(self, sample: Sample, inferer: UncertaintyInferer) -> Predicted | None:
        if (kept := self._kept.pop((sample.case_id, sample.content), None)) is None:
            return None
        prediction, *rest = _mapped(kept, self._read, {})
        return Predicted(prediction.scaled(inferer.scale, inferer.power), *rest)

    def close(self) -> None:
        self._kept.clear()
        if file := vars(self).pop("_file", None):
            with suppress(OSError):  # it would flush to a full disk
                file.close()

    def _write(self, part: Any) -> Any:
        if not isinstance(part, torch.Tensor | np.ndarray) or part.nbytes < _LEAST:
            return part
        offset = self._file.seek(0, 2)
        if offset + 2 * part.nbytes > shutil.disk_usage(self._folder).free:
            raise OSError("No room.")
        values = torch.tensor(np.ascontiguousarray(part)) if isinstance(part, np.ndarray) else part
        self._file.write(values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        self._file.flush()
        return _Written(offset, values.shape, values.dtype, part.device if values is part else None)

    def _read(self, part: Any) -> Any:
        if not isinstance(part, _Written):
            return part
        self._file.seek(part.offset)
        read = np.fromfile(self._file, np.uint8, part.shape.numel() * part.dtype.itemsize)
        values = torch.from_numpy(read).view(part.dtype).view(part.shape)
        return values.numpy() if part.device is None else values.to(part.device)


def _mapped(value: Any, change: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """A copy of nested records with each leaf changed. Parts that were one object stay one."""
    if id(value) not in done:
        if type(value) in (list, tuple):
            done[id(value)] = type(value)(_mapped(part, change, done) for part in value)
        elif is_dataclass(value) and not isinstance(value, type | _Written):
            parts = {field.name: _mapped(getattr(value, field.name), change, done) for field in fields(value)}
            done[id(value)] = replace(value, **parts)
        else:
            done[id(value)] = change(value)
    return done[id(value)]
