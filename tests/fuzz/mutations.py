"""Seeded damage to valid input. ``UQMED_FUZZ=20 pytest tests/fuzz`` tries twenty times as many examples."""

import json
import os
import random
import re
import signal
import traceback
from copy import deepcopy

import pytest

from uqmed.errors import InputError

WORDS = (
    *("", " ", ".", "-", "--", "0", "-1", "1", "2", "007", "0.5", "1,5", "1e999", "1e-320", "nan", "inf", "²"),
    *("9" * 25, "9" * 5000, "x" * 300, "a|b", ";", '"', "'", "[", "[1,2]", "{a: 1}", "a\\b", "é", "\u200b", "\x1b[0m"),
    *("none", "null", "true", "auto", "all", "train", "test", "image", "label", "~no_such_user", "2024-13-45", "a/b"),
)
VALUES = (None, True, 0, -1, 1, 2, 0.5, -0.5, 1e-320, 1e30, 1e308, 10**12, 10**400, float("nan"), [], {}, [[]], [0])
_SECONDS = 10


class Hang(BaseException):
    """Not an ``Exception``, so that no reader takes it for a damaged file."""


def fuzz(examples, attempt):
    """Call ``attempt`` with a generator for each seed, and fail with one example of each kind of crash."""

    def hang(*_):
        raise Hang

    crashes, before = {}, signal.signal(signal.SIGPROF, hang)
    for seed in range(examples * int(os.environ.get("UQMED_FUZZ", 1))):
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)
        try:
            attempt(random.Random(seed))
        except InputError as error:
            assert str(error)
        except (Exception, Hang) as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [frame for frame in frames if f"{os.sep}uqmed{os.sep}" in frame.filename][-1:] or frames[-1:]
            kind = f"{type(error).__name__} at {place[0].filename}:{place[0].lineno}"
            crashes.setdefault(kind, f"{kind}, seed {seed}: {error!s:.200} {getattr(error, '__notes__', '')!s:.300}")
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)
    if crashes:
        pytest.fail("\n".join(crashes.values()), pytrace=False)


def damaged_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 5))):
        start = rng.randrange(len(content) + 1)
        end = start + rng.choice((0, 1, 1, 4, 40, len(content)))
        content[start:end] = rng.choice((b"", b"\0", b"\n", b"\xff", rng.randbytes(1), content[start:end] * 2))
    return bytes(content)


def damaged_text(rng, text):
    """Mostly with other words in place of some of its own, which leaves the syntax whole."""
    if rng.random() < 0.25:
        return damaged_bytes(rng, text.encode())
    parts = re.split(r"([\w./-]+)", text)
    for _ in range(rng.choice((1, 1, 2, 4))):
        parts[rng.randrange(1, len(parts), 2)] = rng.choice((*WORDS, *rng.choices(parts, k=len(WORDS) // 2)))
    return "".join(parts).encode()


def damaged_json(rng, content):
    """Mostly valid JSON, with one entry replaced, removed, repeated or renamed."""
    if rng.random() < 0.1:
        return rng.choice((b"[" * 100_000, damaged_bytes(rng, json.dumps(content).encode())))
    parent = content = deepcopy(content)
    while True:
        key = rng.choice([*parent] if isinstance(parent, dict) else range(len(parent)))
        if not (parent[key] and isinstance(parent[key], dict | list)) or rng.random() < 0.2:
            break
        parent = parent[key]
    match rng.randrange(6), parent:
        case 0, _:
            del parent[key]
        case 1, dict():
            parent[rng.choice(WORDS)] = parent.pop(key)
        case 1, list():
            parent.append(parent[key])
        case 2, _:
            parent[key] = rng.choice((*WORDS, "\0", "\ud800", [parent[key]]))
        case _:
            parent[key] = rng.choice(VALUES)
    return json.dumps(content).encode()
