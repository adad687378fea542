"""The one error that users are meant to see, and what its messages share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """Something that the user passed cannot be used. The message names the cause and the cure."""


class UnscorableError(InputError):
    """The case's files are sound, and yet the model has no answer for it."""


def choose(setting: str, value: str, options: Mapping[str, T]) -> T:
    if value not in options:
        raise InputError(f"Unknown {setting} {value!r}. Choose from: {', '.join(options)}.")
    return options[value]


def require_same_shape(output: Sequence[int], label: Sequence[int]) -> None:
    if tuple(output) != tuple(label):
        raise InputError(
            f"Labels of shape {tuple(label)} do not match the network's output of shape {tuple(output)}. "
            "Pass labels as (batch, channel, ...), at the output's size."
        )


def input_error_in(error: BaseException | None) -> InputError | None:
    """The ``InputError`` that led to this one, if any. MONAI wraps what transforms and config items raise."""
    while error is not None and not isinstance(error, InputError):
        error = error.__cause__
    return error


def first_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that led to it, each once: one that is raised again from within its wrapper closes a ring."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[object], most: int = 5) -> str:
    """The first few items and how many follow, so that a message stays a few lines long."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
