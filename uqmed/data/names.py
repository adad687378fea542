"""Case ids made from file names."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from uqmed.io.formats import stem


def storable(name: str) -> str:
    """With ``%FC`` for each byte of a file's name that is not UTF-8, and that no JSON or table could hold."""
    return re.sub("[\udc80-\udcff]", lambda match: f"%{ord(match[0]) - 0xDC00:02X}", name)


def ids_from_paths(paths: Iterable[Path]) -> dict[Path, str]:
    """Each file's name without its suffix, with as many parent folders in front as make it unique."""
    distinct = sorted(set(paths))
    namesakes = Counter((path.parent, stem(path)) for path in distinct)
    parts = {
        path: (*path.parent.parts[bool(path.anchor) :], _own_name(path, namesakes[path.parent, stem(path)] > 1))
        for path in distinct
    }
    depths = dict.fromkeys(distinct, 1)
    while True:
        ids = {path: "_".join(parts[path][-depths[path] :]) for path in distinct}
        uses = Counter(ids.values())
        extensible = [path for path in distinct if uses[ids[path]] > 1 and depths[path] < len(parts[path])]
        if not extensible:
            return dict(zip(distinct, numbered(list(ids.values())), strict=True))
        for path in extensible:
            depths[path] += 1


def named_from(path: Path, case_id: str) -> Path | None:
    """The highest file or folder whose name is in the id, if that is one which ``ids_from_paths`` could give."""
    names = [storable(_own_name(path, with_suffix)) for with_suffix in (False, True)]
    plain = re.sub(r"_nodule-\d+$", "", case_id)
    candidates = {case_id, plain, re.sub(r"_\d+$", "", plain)}
    for highest in (path, *path.parents):
        names = names if highest is path else [f"{storable(highest.name)}_{name}" for name in names]
        if candidates.intersection(names):
            return highest
    return None


def numbered(names: list[str], separator: str = "_") -> list[str]:
    """The names, with a running number after those that stand more than once."""
    uses, seen = Counter(names), Counter[str]()
    result = []
    for name in names:
        seen[name] += 1
        result.append(name if uses[name] == 1 else f"{name}{separator}{seen[name]}")
    return result


def _own_name(path: Path, with_suffix: bool) -> str:
    return stem(path) + (path.name.removeprefix(stem(path)).replace(".", "_") if with_suffix else "")
