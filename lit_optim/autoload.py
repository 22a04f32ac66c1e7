"""`LIT_OPTIM=doctor,throughput python script.py`: callbacks without a change to the code.

Every Trainer imports this module, so it imports nothing heavy unless the variable is set.
"""

import os
import re
from typing import Any

from lit_optim.errors import require

NAMES = {
    "batch_size": "BatchSizeFinder",
    "compile": "Compile",
    "doctor": "Doctor",
    "ema": "EMA",
    "exact_match": "TrueARExactMatch",
    "gpu": "GPUMonitor",
    "kv_cache": "KVCacheEval",
    "last_checkpoint": "LastCheckpoint",
    "nan": "NaNGuard",
    "oom": "OOMGuard",
    "throughput": "ThroughputLogger",
}


def callbacks() -> list[Any]:
    """The callbacks that `LIT_OPTIM` names, less those that the Trainer has already."""
    words = re.findall(r"[^\s,;]+", os.environ.get("LIT_OPTIM", ""))
    if not words:
        return []
    import lit_optim.callbacks
    from lit_optim import internals

    known = {_bare(word): name for short, name in NAMES.items() for word in (short, name)}
    for word in words:
        require(_bare(word) in known, f"LIT_OPTIM names {word!r}. Choose from {', '.join(NAMES)}.")
    classes = dict.fromkeys(getattr(lit_optim.callbacks, known[_bare(word)]) for word in words)
    attached = internals.callbacks_of_trainer_being_built()
    return [kind() for kind in classes if not any(isinstance(other, kind) for other in attached)]


def _bare(word: str) -> str:
    return re.sub("[-_]", "", word.lower())
