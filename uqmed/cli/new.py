"""``uqmed new``."""

import shutil
from pathlib import Path

from uqmed.bundle_folders import find_bundle
from uqmed.files import whole_folder


def new(bundle: str, folder: Path) -> None:
    source = find_bundle(bundle)
    with whole_folder(folder, outside=source) as partial:
        # Plain copies, which are writable although an installed package may not be.
        shutil.copytree(
            source, partial, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    print(f"Copied {source.name} to {folder}. Edit its configs, then run:")
    print(f"  uqmed run {folder} all --dataset_dir DATA --output_dir RUN")
