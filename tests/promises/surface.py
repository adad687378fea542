"""The public surface as it is now, one entry a line. ``python -m tests.promises.surface`` prints it."""

import argparse
import inspect
import pkgutil
from importlib import import_module

import yaml

import uqmed
from uqmed.bundle_folders import BUNDLES
from uqmed.cli.main import _parser
from uqmed.inferers import METHODS
from uqmed.tasks import TASKS
from uqmed.transforms import CORRUPTIONS

# Other classes offer their constructor, and what they inherit from MONAI or ignite.
MEMBERS = {
    "uqmed:Model": "fit calibrate predict save export to device",
    "uqmed:Pipeline": "__call__",
    "uqmed:Result": "prediction uncertainty lower upper probability classes class_sets volumes",
    "uqmed.tracking:Tracker": "log_settings log_metrics log_file ui_command",
    "uqmed.workflow.job:Job": "all_notes cases check checkpoint facts fingerprint join_processes limits output_dir "
    "pseudonyms run tracker training_cases",
}
_RESULTS = {"uqmed.Result": ("distribution", "bounds", "voxel_volume"), "uqmed.CaseResult": ()}  # and private fields


def surface():
    entries = [*_names(), *_commands(), *_config_keys()]
    for kind, names in {"task": TASKS, "method": METHODS, "corruption": CORRUPTIONS}.items():
        entries += [f"{kind} {name}" for name in names]
    return sorted(entries)


def _names():
    packages = [found.name for found in pkgutil.walk_packages(uqmed.__path__, "uqmed.") if found.ispkg]
    for package in map(import_module, ["uqmed", *packages]):
        for name in vars(package).get("__all__", ()):
            path, value = f"{package.__name__}.{name}", getattr(package, name)
            if path in _RESULTS:
                yield from (f"{path}.{field}" for field in value.__dataclass_fields__ if field not in _RESULTS[path])
            else:
                yield path + _arguments(value)
    for owner, members in MEMBERS.items():
        for member in members.split():
            value = inspect.getattr_static(pkgutil.resolve_name(owner), member)
            prefix = "@job" if owner.endswith(":Job") else owner.replace(":", ".")
            yield f"{prefix}.{member}{_arguments(value)}"


def _arguments(value):
    """As in ``(needed, optional=, *, by_name=)``."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    if hasattr(value, "model_fields"):
        return f"(*, {', '.join(name + '=' for name in value.model_fields)})"
    words = []
    for name, parameter in inspect.signature(value).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if name != "self":
            words.append(stars + name + "=" * (parameter.default is not parameter.empty))
    return f"({', '.join(words)})"


def _commands():
    (commands,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        for action in command._actions[1:]:
            word = action.option_strings[0] if action.option_strings else action.dest.upper()
            yield from (f"uqmed {name} {word} {choice}".strip() for choice in action.choices or [""])


def _config_keys():
    for path in BUNDLES.glob("*/configs/*.yaml"):
        config, keys = yaml.safe_load(path.read_text(encoding="utf-8")), []
        for key, value in config.items() if path.stem in ("train", "inference") else ():
            is_section = isinstance(value, dict) and "_target_" not in value
            keys += [key, *(f"{key}::{inner}" for inner in (value if is_section else ()))]
        yield f"{path.parents[1].name}/{path.name}[{', '.join(sorted(keys))}]"


if __name__ == "__main__":
    print("\n".join(surface()))
