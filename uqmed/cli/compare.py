"""``uqmed compare``."""

from collections.abc import Sequence
from typing import Any

from uqmed.bundle_folders import find_bundle
from uqmed.errors import InputError


def compare(bundle: str, overlays: Sequence[str] = (), /, **settings: Any) -> None:
    find_bundle(bundle)  # before the imports, which take seconds
    from uqmed.comparison.compare import Comparison
    from uqmed.workflow.failures import stopped_with_a_message

    comparison = Comparison(bundle, overlays, **settings)
    with stopped_with_a_message(comparison.base.scrub):
        table = comparison.run()
        failed = table[table["status"] != "ok"].drop_duplicates("method")
        lines = [f"{row.method} failed: {row.message}" for row in failed.itertuples()]
        if problems := [*lines, *filter(None, [comparison.problems])]:
            raise InputError("\n".join(problems))
