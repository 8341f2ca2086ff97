"""One spelling for each value: case, spaces and Unicode form do not make a new class, slice or group."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from ncmi_audit.contracts import Split
from ncmi_audit.data.tables import name_key


def class_key(name: str) -> str:
    """A lone letter keeps its case, which in handwriting is the class."""
    key = name_key(name)
    return name.strip() if len(key) == 1 and name.strip().isalpha() else key


def usual_spellings(values: Iterable[str], key: Callable[[str], str] = name_key) -> dict[str, str]:
    """For each value, its most frequent spelling. Lower case wins a tie."""
    counts = Counter(values)
    usual: dict[str, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value != value.lower(), len(value), value)):
        usual.setdefault(key(value), value.strip())
    return {value: usual[key(value)] for value in counts}


def distinct(names: list[str]) -> list[str]:
    """A name that stands twice is numbered, as ImageNet's "crane (1)" and "crane (2)". Lists that agree still do."""
    counts = Counter(names)
    seen = Counter[str]()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if counts[name] == 1 else f"{name} ({seen[name]})")
    return numbered


def tidied(split: Split) -> Split:
    columns = {name: list(map(usual_spellings(values).__getitem__, values)) for name, values in split.columns.items()}
    return replace(split, columns=dict(columns), classes=distinct(split.classes))


def spelled_like(names: Iterable[str], known: Iterable[str]) -> list[str]:
    """`names` as `known` spells them. Where either holds two names that differ only so, as `a` and `A`, both stay."""
    names = list(names)
    spellings = defaultdict(list)
    for name in known:
        spellings[class_key(name)].append(name)
    own = Counter(map(class_key, names))
    return [
        spellings[key][0] if own[key] == len(spellings[key]) == 1 else name
        for name, key in zip(names, map(class_key, names), strict=True)
    ]
