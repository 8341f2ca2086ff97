"""A `pickle_module` for torch.load that builds tensors and plain containers, and nothing else.

`weights_only` knows neither protocol 4 nor NumPy's arrays. The plain data that training scripts save beside their
weights is of no use here, so it is read into a placeholder.
"""

import collections
import pickle
import re
from typing import Any

import torch

_BUILT: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
}
_PLAIN_DATA = re.compile(
    r"numpy(\..+)?\.(dtype|ndarray|scalar|_reconstruct|_frombuffer)|_codecs\.encode|argparse\.Namespace"
    r"|types\.SimpleNamespace|pathlib\..*Path|datetime\.\w+|torch\.(Size|device|b?float\d+)"
    r"|(builtins|__builtin__)\.(set|frozenset|bytearray|slice|range|complex)"
)


class _Placeholder:
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (whole := f"{module}.{name}") in _BUILT:
            # Behind a function of its own, since a pickle can set attributes on whatever it is given.
            return lambda *arguments: _BUILT[whole](*arguments)
        if _PLAIN_DATA.fullmatch(whole):
            return type("Placeholder", (_Placeholder,), {})
        raise pickle.UnpicklingError(f"GLOBAL {whole}")
