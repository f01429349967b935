"""`vrdzoo import`"""

from pathlib import Path

import numpy as np
import torch

from vrdzoo.errors import InputError
from vrdzoo.files import AnyPath
from vrdzoo.models.rvl_bert.released import convert_released_checkpoint
from vrdzoo.storage.checkpoint import load_tensors, save_tensors
from vrdzoo.storage.fingerprints import compute_fingerprint
from vrdzoo.storage.run_directory import RunDirectory

# A training checkpoint's record of its best score may be a NumPy number. Rebuilding one runs no other code.
_SCALAR = np.float64(0).__reduce__()[0]
NUMPY_NUMBERS = [
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8")),
]


def import_weights(
    source: AnyPath,
    output: AnyPath | None = None,
    *,
    bert: str = "google-bert/bert-base-uncased",
    alpha: float | None = None,
    cache: AnyPath | None = None,
) -> Path:
    """Convert VL-BERT's pretrained file, or one of RVL-BERT's VRD checkpoints, to model.ckpt."""
    with RunDirectory(
        "import", output, dict(locals()), {"source": compute_fingerprint(source, cache)}
    ) as run:
        path = run.path / "model.ckpt"
        if not run.finished:
            with torch.serialization.safe_globals(NUMPY_NUMBERS):  # type: ignore[arg-type]
                content = load_tensors(source)
            try:
                head = convert_released_checkpoint(content, alpha, bert=bert, cache=cache)
            except InputError as error:
                raise InputError(f"Cannot import {source}: {error}.") from None
            run.start()
            save_tensors(head.checkpoint(), path)
            run.update(finished=True)
    print(f"The converted weights are in {path}")
    return path
