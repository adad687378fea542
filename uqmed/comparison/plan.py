"""What a comparison runs."""

from collections.abc import Mapping
from itertools import product
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

from uqmed.engines.fitting import Seed
from uqmed.errors import InputError, choose
from uqmed.inferers import METHODS
from uqmed.transforms.corruptions import CORRUPTIONS

Variants = dict[str, dict[str, Any]]  # the settings that make each method


class Condition(NamedTuple):
    corruption: str
    severity: int


CLEAN = Condition("none", 0)
CONTROL = Condition("control", 0)  # no corruption either, on those cases alone that the corruptions get
_MOST_SEEDS = 100


class Plan(BaseModel):
    """The config's ``compare``, and the command's options of the same names.

    Attributes:
        methods: Names, or ``all``. By default those that train no network.
        seeds: How many, or which.
        corruptions: Names, ``all`` or ``none``.
        shift_seeds: How many of the seeds are run under the corruptions too.
        max_cases: Bounds the val, calibration and test cases, which are then spread evenly over each split.
        shift_cases: Bounds the test cases under corruptions further.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    methods: Annotated[list[str], Field(min_length=1)] | None = None
    seeds: Annotated[list[Seed], Field(min_length=1)] = [0, 1, 2]
    corruptions: list[str] = ["all"]
    severities: list[Annotated[int, Field(ge=1, le=5)]] = [1, 3, 5]
    shift_seeds: NonNegativeInt = 1
    max_cases: PositiveInt | None = None
    shift_cases: PositiveInt | None = None

    @field_validator("methods", "seeds", "corruptions", "severities", mode="before")
    @classmethod
    def _as_list(cls, value: Any, info: Any) -> Any:
        if value is None:
            return None if info.field_name == "methods" else []
        text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        words = [word.strip("'\"") for word in text.translate(str.maketrans(",[]", "   ")).split()]
        if info.field_name == "seeds" and not isinstance(value, list) and text.isdecimal() and int(text):
            if int(text) > _MOST_SEEDS:
                raise ValueError(f"counts the seeds, up to {_MOST_SEEDS}; for this one seed, add a comma")
            return list(range(int(text)))
        return list(dict.fromkeys(str(int(word)) if word.isdecimal() else word for word in words))

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        try:
            plan = cls(**options)
        except ValidationError as error:
            problem = error.errors()[0]
            demand = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
            raise InputError(f"--{problem['loc'][0]} {demand}, got {problem['input']!r:.80}.") from None
        for name in plan.corruptions:
            choose("corruption", name, dict.fromkeys([*CORRUPTIONS, "all", "none"]))
        return plan

    def conditions(self, seed: int, cases: int) -> list[Condition]:
        names = list(CORRUPTIONS) if "all" in self.corruptions else [n for n in self.corruptions if n != "none"]
        shifted = list(product(names, self.severities)) if seed in self.seeds[: self.shift_seeds] else []
        needs_control = shifted and (self.shift_cases or cases) < cases
        return [CLEAN, *([CONTROL] if needs_control else []), *(Condition(*pair) for pair in shifted)]

    def variants(self, config: Mapping[str, Any]) -> Variants:
        known = known_variants(config)
        if self.methods is None:
            cheap = [name for name in config.get("methods", known) if name not in METHODS or _is_cheap(name)]
            return {name: known[name] for name in cheap}
        if "all" in self.methods:
            # That is one of the nine.
            return {name: settings for name, settings in known.items() if name != "vvl" or "scheme" not in config}
        return {name: choose("method", name, known) for name in self.methods}


def known_variants(config: Mapping[str, Any]) -> Variants:
    """A bundle's methods, and the paper's nine variants of vvl. As there, masks follow the mean probabilities."""
    if "methods" not in config:
        raise InputError("This bundle has one method, so there is nothing to compare.")
    shared = {"use_mean": True} if "use_mean" in config else {}
    variants = {name: {"method": name, **shared} for name in config["methods"]}
    if "vvl" in variants and {"layers", "scheme"} <= config.keys():
        for scheme, layers in product(("frozen", "trainable", "joint"), ("first", "last", "both")):
            variants[f"vvl_{layers}_{scheme}"] = variants["vvl"] | {"layers": layers, "scheme": scheme}
    return variants


def _is_cheap(name: str) -> bool:
    return not METHODS[name].trains_backbone
