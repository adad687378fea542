"""Where the bundles are."""

import os
from pathlib import Path

from uqmed.errors import InputError

_PACKAGE = Path(__file__).parent
# In a checkout they lie beside the package, and in a wheel inside it.
BUNDLES = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent / "bundles"


def bundle_names() -> list[str]:
    return sorted(config.parent.parent.name for config in BUNDLES.glob("*/configs/train.yaml"))


def find_bundle(name: str) -> Path:
    """A bundle by its folder, or by its name."""
    for folder in (Path(name).expanduser(), BUNDLES / name):
        if os.path.isfile(folder / "configs" / "train.yaml"):  # noqa: PTH113 (pathlib raises on a long name)
            return folder.absolute()
    raise InputError(f"{name!r} is no uqmed bundle. Give a bundle's folder, or one of: {', '.join(bundle_names())}.")
