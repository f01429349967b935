"""A DataModule class for each built-in dataset."""

import inspect
from typing import Any, ClassVar

from vrdzoo.data.module import SceneDataModule
from vrdzoo.data.reader import Reader
from vrdzoo.data.readers.coco import Coco
from vrdzoo.data.readers.gqa import GQA
from vrdzoo.data.readers.hico import Hico
from vrdzoo.data.readers.jsonl import Jsonl
from vrdzoo.data.readers.label_studio import LabelStudio
from vrdzoo.data.readers.open_images import OpenImages
from vrdzoo.data.readers.psg import PSG
from vrdzoo.data.readers.reltr import RelTR
from vrdzoo.data.readers.shapes import Shapes
from vrdzoo.data.readers.spatialsense import SpatialSense
from vrdzoo.data.readers.vg150 import VG150
from vrdzoo.data.readers.vgr import VGR
from vrdzoo.data.readers.vrd import VRD
from vrdzoo.files import AnyPath
from vrdzoo.settings_docs import document_settings

COMMON_DOCSTRING = """

Args:
    root: The dataset's directory.
    pixels: Whether the images are needed. With False, annotations suffice.
    cache: The directory for downloads and file fingerprints.

Example:
    >>> data = {name}("DIR", batch_size=16)
    >>> Trainer().fit(LPGAModule(data.vocabulary), data)
"""


class ReaderDataModule(SceneDataModule):
    """Builds its `reader_class` from the constructor's arguments."""

    reader_class: ClassVar[type[Reader]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "reader_class" in vars(cls):
            cls.__doc__ = (cls.__doc__ or "") + COMMON_DOCSTRING.format(name=cls.__name__)
            _self, *parameters, _settings = inspect.signature(Reader.__init__).parameters.values()
            document_settings(cls, parameters, cls.reader_class.Settings)

    def __init__(self, root: AnyPath | None = None, **options: Any) -> None:
        super().__init__(self.reader_class(root, **options))


class ShapesDataModule(ReaderDataModule):
    """Generated images of shapes, for trying a head without a download."""

    reader_class = Shapes


class VRDDataModule(ReaderDataModule):
    """The VRD dataset (Lu et al., 2016)."""

    reader_class = VRD


class SpatialSenseDataModule(ReaderDataModule):
    """The SpatialSense dataset of true/false spatial relations (Yang et al., 2019)."""

    reader_class = SpatialSense


class VG150DataModule(ReaderDataModule):
    """Visual Genome's VG150 split."""

    reader_class = VG150


class VGRDataModule(ReaderDataModule):
    """The Visual Genome subset of the LPGA paper."""

    reader_class = VGR


class JsonlDataModule(ReaderDataModule):
    """A directory of vrdzoo's scene files."""

    reader_class = Jsonl


class CocoDataModule(ReaderDataModule):
    """COCO annotation files with relations."""

    reader_class = Coco


class RelTRDataModule(ReaderDataModule):
    """COCO annotation files with RelTR's rel.json."""

    reader_class = RelTR


class PSGDataModule(ReaderDataModule):
    """The Panoptic Scene Graph dataset, with boxes."""

    reader_class = PSG


class OpenImagesDataModule(ReaderDataModule):
    """Open Images' relationship annotations."""

    reader_class = OpenImages


class GQADataModule(ReaderDataModule):
    """GQA's scene graphs."""

    reader_class = GQA


class HicoDataModule(ReaderDataModule):
    """HICO-DET's human-object interactions."""

    reader_class = Hico


class LabelStudioDataModule(ReaderDataModule):
    """A Label Studio JSON export."""

    reader_class = LabelStudio
