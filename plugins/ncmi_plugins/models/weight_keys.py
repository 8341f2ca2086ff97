"""Finding a network's weights among those of whatever wrapped it for training."""

import re
from collections import Counter

from torch import Tensor

from ncmi_audit.errors import AuditError, listing

_FOR_TRAINING = re.compile(r"criterion|loss|metric|(^|[._])(acc|accuracy|f1|confusion|confmat)([._]|$)|n_averaged")


def _prefixes(keys: list[str], wanted: set[str]) -> Counter[str]:
    """How many of the wanted keys stand behind each prefix."""
    found = Counter[str]()
    for key in keys:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        found.update(key[:start] for start in starts if key[start:] in wanted)
    return found


def _is_layer(tensor: Tensor) -> bool:
    return sum(side > 1 for side in tensor.shape) > 1


def for_network(weights: dict[str, Tensor], wanted: set[str]) -> tuple[dict[str, Tensor], list[str]]:
    """The weights under the network's own keys, and the keys that were left out.

    DataParallel, torch.compile and Lightning each put a name before every key, and MMPretrain has one for the backbone
    and one for the head. A layer that finds no place stays, so that the strict load refuses it.
    """
    rest = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}
    found: dict[str, Tensor] = {}
    used: list[str] = []
    while len(used) < 2 and (ranked := _prefixes(list(rest), wanted - found.keys()).most_common()):
        best = [prefix for prefix, count in ranked if count == ranked[0][1]]
        if len(best) > 1 and not used and ranked[0][1] > len(wanted) / 2:
            raise AuditError(
                f"The checkpoint holds several such networks: {listing(prefix.rstrip('.') for prefix in best)}.",
                "Save the state dict of the one that is meant.",
            )
        prefix = min(best, key=len)
        if used and prefix.startswith(used[0]):
            break
        used.append(prefix)
        missing = wanted - found.keys()
        for key in [key for key in rest if key.startswith(prefix) and key[len(prefix) :] in missing]:
            found[key[len(prefix) :]] = rest.pop(key)
    layered = {key.rpartition(".")[0] for key, tensor in rest.items() if _is_layer(tensor)}

    def harmless(key: str) -> bool:
        outside = bool(used) and not key.startswith(tuple(used)) and key.rpartition(".")[0] not in layered
        return bool(_FOR_TRAINING.search(key.lower())) or outside

    left_out = list(filter(harmless, rest))
    return {key: value for key, value in rest.items() if key not in left_out} | found, left_out
