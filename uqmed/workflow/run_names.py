"""A run's name in MLflow. The UI cuts long ones short, so what tells runs apart comes first."""

from collections.abc import Mapping

from uqmed.tracking.privacy import may_hold_path, setting_as_text
from uqmed.workflow.settings import CALIBRATION_FIELDS, RunSettings, is_expression

_SHOWN = 3
_NOT_TELLING = (RunSettings.model_fields.keys() - {"seed", "split"}) | {"save_images", "num_workers"}


def run_name(purpose: str, data: str, changed: Mapping[str, object], bundle: str) -> str:
    """As in ``all alpha=0.2 on acdc (stored_predictions)``. ``changed`` is what the user set differently."""
    telling = {
        name: value
        for name, value in changed.items()
        if isinstance(value, str | int | float) and name not in _NOT_TELLING and not name.startswith("write_")
    }
    names = sorted(telling, key=lambda name: (name != "method", name not in CALIBRATION_FIELDS, name))
    options = [
        f"{name}={setting_as_text(name, telling[name]):.30}"
        for name in names
        if not (may_hold_path(name, telling[name]) or is_expression(telling[name]))
    ]
    purpose = "all" if purpose.endswith("fit+calibrate+evaluate") else purpose
    words = [purpose, *options[:_SHOWN], *["…"] * (len(options) > _SHOWN), *([f"on {data}"] if data else [])]
    return f"{' '.join(words)} ({bundle})"
