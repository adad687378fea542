"""A program that was written against a release keeps working."""

import re
from pathlib import Path

import pytest

from tests.promises.surface import surface

LIST = Path(__file__).parent / "surface.txt"


def parsed(entry):
    name, bracket, inner = re.fullmatch(r"([^(\[]+)([(\[]?)(.*?)[)\]]?", entry).groups()
    return name, bracket, inner.split(", ") if inner else []


def still_serves(old, new):
    _, bracket, before = parsed(old)
    _, _, after = parsed(new)
    if bracket != "(":
        return set(before) <= set(after)

    def positional(words):
        return [word.rstrip("=") for word in (words[: words.index("*")] if "*" in words else words)]

    in_order = positional(after)[: len(positional(before))] == positional(before)
    kept = all(word in after or f"{word}=" in after for word in before if word != "*")
    return in_order and kept and all(word in before or word.endswith("=") or word[0] == "*" for word in after)


@pytest.fixture(scope="module")
def entries():
    return LIST.read_text(encoding="utf-8").splitlines(), surface()


def test_all_that_was_offered_still_is(entries):
    listed, current = entries
    now = {parsed(entry)[0]: entry for entry in current}
    assert [old for old in listed if parsed(old)[0] not in now or not still_serves(old, now[parsed(old)[0]])] == []


def test_nothing_is_offered_by_accident(entries):
    listed, current = entries
    assert sorted(set(current) - set(listed)) == [], f"If these are meant to stay for good, add them to {LIST.name}."


def test_the_configs_and_the_manual_name_only_what_is_public(entries):
    root = LIST.parents[2]
    files = [*root.glob("bundles/*/*/*.yaml"), *root.glob("uqmed/wrapping/templates/*"), *root.glob("docs/*.md")]
    text = "\n".join(path.read_text(encoding="utf-8") for path in files)
    named = set(re.findall(r"_target_: (uqmed[\w.]*\w)\b(?!\.)", text)) | set(re.findall(r"@job\.\w+", text))
    named |= {f"{package}.{name}" for package, name in re.findall(r"from (uqmed\S*) import (\w+)", text)}
    assert len(named) > 50 and named - {parsed(entry)[0] for entry in entries[0]} == {"uqmed.handlers"}


@pytest.mark.parametrize(
    ("old", "new", "serves"),
    [
        ("f(a, b=)", "f(a=, b=, c=, *, d=)", True),
        ("f(a, *, b=)", "f(a, b=)", True),
        ("f(a, b)", "f(b, a)", False),
        ("f(a, b=)", "f(a, *, b=)", False),
        ("f(a=)", "f(a)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(*, a=)", "f()", False),
        ("x.yaml[a, b]", "x.yaml[a, c]", False),
    ],
)
def test_what_counts_as_a_break(old, new, serves):
    assert still_serves(old, new) == serves
