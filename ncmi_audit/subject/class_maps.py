"""The ways in which a dataset's class names could map to a model's outputs."""

import re
from collections import defaultdict
from importlib.metadata import distribution
from pathlib import Path

from ncmi_audit.data.tables import name_key, whole_number
from ncmi_audit.errors import AuditError, ClassMismatch, listing
from ncmi_audit.record import ClassMap

REMEDY = "Pass --classes FILE with one class name a line, in the order of the model's outputs."
IMAGENETS = {
    1000: "imagenet",
    1001: "imagenet",
    11221: "imagenet21k_miil",
    11821: "imagenet12k",
    21841: "imagenet22k",
    21842: "imagenet22k_ms",
    21843: "imagenet21k_goog",
}


def informative(names: list[str] | None) -> bool:
    """Placeholders such as LABEL_0, LABEL_1 name nothing."""
    return bool(names) and not all(
        re.fullmatch(rf"(label|class)[ _]?{i}", n.lower()) for i, n in enumerate(names or [])
    )


def match_names(classes: list[str], names: list[str]) -> dict[str, int]:
    """The classes that match exactly one output: to the letter, else loosely, else by one of its synonyms."""
    tiers: list[dict[str, set[int]]] = [defaultdict(set), defaultdict(set), defaultdict(set)]
    for index, name in enumerate(names):
        tiers[0][name].add(index)
        tiers[1][_key(name)].add(index)
        for synonym in name.split(","):
            tiers[2][_key(synonym)].add(index)
    matches = {name: tiers[0].get(name) or tiers[1].get(_key(name)) or tiers[2].get(_key(name)) for name in classes}
    return {name: min(found) for name, found in matches.items() if found and len(found) == 1}


def _key(name: str) -> str:
    number = whole_number(name)
    return name_key(name) if number is None else str(number)


def _in_order(method: str, names: list[str], offset: int = 0) -> ClassMap:
    method += ", after a background output" if offset else ""
    return ClassMap(method=method, outputs={name: index + offset for index, name in enumerate(names)})


def imagenet_names(outputs: int) -> tuple[list[str], list[str]] | None:
    """WordNet ids and descriptions, if an ImageNet has this many classes."""
    if not (subset := IMAGENETS.get(outputs)):
        return None
    ids = _timm_list(f"{subset}_synsets.txt")
    lemmas = dict(line.split("\t") for line in _timm_list("imagenet_synset_to_lemma.txt"))
    return ids, [lemmas[name] for name in ids]


def _timm_list(name: str) -> list[str]:
    """Importing timm for it would take over a second."""
    return Path(str(distribution("timm").locate_file(f"timm/data/_info/{name}"))).read_text("utf-8").splitlines()


def _by_imagenet(classes: list[str], outputs: int) -> list[ClassMap]:
    if not (known := imagenet_names(outputs)):
        return []
    offsets = (1, 0) if outputs == 1001 else (0,)
    return [
        ClassMap(
            method=f"ImageNet index of each {what}" + (", after a background output" if offset else ""),
            outputs={name: index + offset for name, index in match_names(classes, names).items()},
        )
        for what, names in zip(("WordNet id", "class name"), known, strict=True)
        for offset in offsets
    ]


def _by_number(classes: list[str], outputs: int) -> list[ClassMap]:
    """Numbered classes keep their places when some are missing."""
    values = {name: whole_number(name) for name in classes}
    if None in values.values():
        return []
    maps = []
    for first in (0, 1):
        numbers = list(range(first, first + outputs))
        orders = {"class numbers": numbers, "class numbers sorted as text": sorted(numbers, key=str)}
        for method, order in orders.items():
            place: dict[int | None, int] = {number: index for index, number in enumerate(order)}
            outputs_of = {name: place[value] for name, value in values.items() if value in place}
            maps.append(ClassMap(method=method + (", counted from 1" if first else ""), outputs=outputs_of))
    if outputs == 1001:
        shifted = {name: value + 1 for name, value in values.items() if value is not None and value < 1000}
        maps.append(ClassMap(method="class numbers, after a background output", outputs=shifted))
    return maps


def _by_order(classes: list[str], outputs: int, ordered: bool) -> list[ClassMap]:
    if len(classes) not in (outputs, outputs - (outputs == 1001)):
        return []

    def natural(name: str) -> list[tuple[int, str]]:
        return [(int(digits or 0), text) for digits, text in re.findall(r"([0-9]{0,18})([^0-9]*)", name.lower())]

    orders = {"the dataset's own class order": classes} if ordered else {}
    orders["class names sorted as text"] = sorted(classes)
    orders["class names in natural order"] = sorted(classes, key=natural)
    offsets = (1, 0) if len(classes) < outputs else (0,)
    return [_in_order(method, order, offset) for method, order in orders.items() for offset in offsets]


def class_maps(
    classes: list[str], present: list[str], ordered: bool, outputs: int, names: list[str] | None, origin: str
) -> list[ClassMap]:
    """The candidates, most conventional first. `classes` is every name known, and `present` those with images."""

    def usable(maps: list[ClassMap]) -> list[ClassMap]:
        distinct: dict[tuple[int, ...], ClassMap] = {}
        for candidate in maps:
            places = tuple(candidate.outputs.get(name, -1) for name in present)
            if -1 not in places and len(set(places)) == len(places):
                distinct.setdefault(places, candidate)
        return list(distinct.values())

    wordnet = all(re.fullmatch(r"n\d{8}", name) for name in present)
    matched: dict[str, int] = {}
    if names and informative(names):
        background = int(outputs == 1001 and len(names) == 1000)
        if len(names) + background != outputs:
            raise AuditError(f"{origin} name {len(names):,} classes, but the model has {outputs:,} outputs.", REMEDY)
        matched = {name: index + background for name, index in match_names(classes, names).items()}
        method = f"by name, from {origin}" + (", after a background output" if background else "")
        if found := usable([ClassMap(method=method, outputs=matched)]):
            return found
    # Numbers on either side carry no meaning to match, and WordNet ids have their own index.
    numbered = any(all(whole_number(name) is not None for name in side) for side in (present, names or ["-"]))
    if names and informative(names) and not (numbered or (wordnet and outputs >= 1000)):
        strays = [name for name in present if name not in matched] or present
        raise ClassMismatch(
            f"These classes do not each match one class name from {origin}: {listing(strays)}. "
            f"The names are {listing(names)}.",
            "Rename them, or pass --classes FILE with the data's names in the order of the model's outputs.",
            unrelated=len(present) != outputs or 2 * len(matched) < len(present),
        )
    maps = usable(_by_imagenet(classes, outputs)) if wordnet else []
    if not maps:
        orders = _by_order(classes, outputs, ordered) + _by_order(present, outputs, ordered)
        maps = usable(_by_number(classes, outputs) + orders) or usable(_by_imagenet(classes, outputs))
    if not maps:
        raise ClassMismatch(
            f"The data has {len(classes):,} classes ({listing(classes, 5)}), but the model has {outputs:,} outputs, "
            "and nothing says which output is which class.",
            REMEDY,
            unrelated=True,
        )
    return maps


def output_names(class_map: ClassMap, outputs: int, names: list[str] | None) -> list[str]:
    """A name for every output: the model's or ImageNet's, else the data's."""
    if not informative(names) and "ImageNet" in class_map.method:
        names = (imagenet_names(outputs) or ([], []))[1]
    names = list(names or []) if informative(names) else []
    if len(names) == outputs - 1:
        names.insert(0 if "background" in class_map.method else outputs, "background")
    named = names or [f"output {index}" for index in range(outputs)]
    for name, index in class_map.outputs.items():
        if not names or name_key(name) == name_key(named[index]):
            named[index] = name
        elif re.fullmatch(r"n\d{8}", name) and name not in named[index]:  # an id alone tells the reader nothing
            named[index] = f"{named[index]}, {name}"
    return named
