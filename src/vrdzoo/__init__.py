"""Visual relationship detection on PyTorch Lightning."""

import lazy_loader

# __init__.pyi lists the public names. They are imported on first use, so `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
