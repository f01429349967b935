"""Image metadata and image lookup for VG150 and VGR, subsets of Visual Genome (Krishna et al., 2017)."""

from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.reader import Reader
from vrdzoo.files import read_json
from vrdzoo.structures.image import SUFFIXES, is_image_file
from vrdzoo.structures.predicates import VG150

CORRUPT_IMAGE_IDS = {1592, 1722, 4616, 4617}
IMAGE_DIRECTORIES = ("", "images", "VG_100K", "VG_100K_2", "images/VG_100K", "images2/VG_100K_2")
IMAGE_LAYOUT = """\
  image_data.json
  VG_100K/ and VG_100K_2/, or all images in one of them or in images/
      from https://homes.cs.washington.edu/~ranjay/visualgenome/api.html"""


class ImageEntry(Struct, gc=False):
    """An entry of image_data.json."""

    width: float
    height: float
    image_id: int | str | None = None
    id: int | str | None = None  # the name of `image_id` in version 1.0
    file_name: str | None = None
    filename: str | None = None
    url: str | None = None

    @property
    def normalized_id(self) -> int | str | None:
        """The id, converted to an integer if it is a decimal string."""
        raw_id = self.id if self.image_id is None else self.image_id
        # An id with leading zeros stays a string, because the zeros are part of the image's file name.
        if isinstance(raw_id, str) and raw_id.isdecimal() and raw_id[0] != "0":
            return int(raw_id)
        return raw_id

    @property
    def scene_id(self) -> str:
        normalized_id = self.normalized_id
        return self.image_path if normalized_id is None else str(normalized_id)

    @property
    def image_path(self) -> str:
        """The file name, taken from the name fields, the id or the URL. Empty if the entry has none."""
        if file_name := self.file_name or self.filename:
            return file_name
        if self.normalized_id is None:
            return (self.url or "").rpartition("/")[2]
        file_name = str(self.normalized_id)
        return file_name if file_name.lower().endswith(SUFFIXES) else f"{file_name}.jpg"


def read_image_data(path: Path) -> list[ImageEntry]:
    return read_json(path, list[ImageEntry])


class ImageLocator:
    """Resolves a file name such as "1.jpg" to its path.

    Scenes store only the file name, so that they do not depend on how the image archives were unpacked.
    """

    def __init__(self, root: Path) -> None:
        self.directories = [root / name for name in IMAGE_DIRECTORIES if (root / name).is_dir()]
        self.default_directory = root / "VG_100K"
        self._listings: dict[str, dict[str, Path]] = {}

    def __call__(self, file_name: str) -> Path:
        for directory in self.directories:
            if (path := directory / file_name).exists():
                return path
        # ".jpg" is only assumed if image_data.json gives just an id, so other extensions are tried too.
        subdirectory, _, stem = file_name.removesuffix(".jpg").rpartition("/")
        if subdirectory not in self._listings:
            self._listings[subdirectory] = self._list_images(subdirectory)
        return self._listings[subdirectory].get(stem) or self.default_directory / file_name

    def _list_images(self, subdirectory: str) -> dict[str, Path]:
        """Return paths by stem. One listing is far faster than trying each extension for each image."""
        paths = [x for root in self.directories for x in (root / subdirectory).glob("*") if is_image_file(x)]
        paths.sort(key=lambda path: SUFFIXES.index(path.suffix.lower()))
        return {path.stem: path for path in reversed(paths)}


class VisualGenome(Reader):
    exact_sizes = False  # image_data.json has a few wrong sizes; boxes are used relative to the size

    def has_benchmark_content(self, splits: Collection[PackedScenes]) -> bool:
        predicates = {name for scenes in splits for name in scenes.statistics.predicates}
        # Half of VG150's predicates are enough, because each subset of Visual Genome selects different ones.
        return len(predicates.intersection(VG150)) >= len(VG150) / 2

    def build_image_locator(self) -> ImageLocator:
        return ImageLocator(self.root)

    def list_missing_files(self) -> list[str]:
        """Boxes cannot be mapped to the images without the sizes in image_data.json."""
        return [] if (self.root / "image_data.json").exists() else ["image_data.json"]
