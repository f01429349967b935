"""python tools/ready_model.py VRD_DIRECTORY OUTPUT: train the ready model, and put it into the package."""

import sys
from pathlib import Path

from vrdzoo.models.ready.module import ReadyModule
from vrdzoo.models.registry import load, resolve_checkpoint
from vrdzoo.storage.checkpoint import save_tensors
from vrdzoo.workflows.train import train

if __name__ == "__main__":
    root, output = sys.argv[1:]
    data = {"name": "vrd", "root": root, "val_fraction": 0, "batch_size": 8}
    train({"name": "ready"}, data, output, pixels=False)
    trained = load(Path(output, "best.ckpt"))
    with_pixels = ReadyModule(
        trained.vocabulary, revisions=trained.hub.revisions
    )  # adds SigLIP, which never trains
    with_pixels.load_state_dict(trained.state_dict())
    with_pixels.training_record = trained.training_record
    content = with_pixels.checkpoint()
    content["state_dict"] = {
        k: x.half() if x.is_floating_point() else x for k, x in content["state_dict"].items()
    }
    save_tensors(content, path := Path(resolve_checkpoint(None)))
    print(f"Wrote {path.stat().st_size / 1e6:.1f} MB to {path}")
