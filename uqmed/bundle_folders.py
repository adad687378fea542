"""Where the bundles are."""

import os
import sys
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType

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


def make_importable(folder: Path) -> None:
    """A bundle's own Python code, if it has any. Every bundle calls its package ``scripts``, so another's must go."""
    if not any((*folder.glob("*.py"), *folder.glob("*/*.py"), *folder.glob("scripts/**/*.py"))):
        return
    own = folder / "scripts"
    if own.is_dir() and list(getattr(sys.modules.get("scripts"), "__path__", ())) != [str(own)]:
        for name in [name for name in sys.modules if name.split(".")[0] == "scripts"]:
            del sys.modules[name]
        if not (own / "__init__.py").exists():  # any other on the path that has one would be taken first
            sys.modules["scripts"] = ModuleType("scripts")
            sys.modules["scripts"].__path__ = [str(own)]
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    invalidate_caches()
