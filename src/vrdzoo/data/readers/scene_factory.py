"""Creation of the scene for an image that an annotation file refers to by name."""

import os

from vrdzoo.data.reader import Reader
from vrdzoo.structures.scene import Scene
from vrdzoo.structures.validation import fill_size


class SceneFactory:
    """Creates empty scenes, and searches `directories` for their image files.

    The directories are relative to the reader's root and are searched in order. A scene whose image file
    does not exist gets a path in the first directory.
    """

    def __init__(self, reader: Reader, *directories: str) -> None:
        self.reader = reader
        self.root = str(reader.root)
        prefixes = ["" if name in ("", ".") else f"{name}/" for name in dict.fromkeys(directories)]
        self.default_prefix = prefixes[0]
        self.existing_prefixes = [prefix for prefix in prefixes if (reader.root / prefix).is_dir()]

    def create_scene(
        self,
        image_id: int | str | None,
        *file_names: str,
        width: float | None = None,
        height: float | None = None,
    ) -> Scene:
        """Return a scene without annotations for the first of `file_names` that exists.

        If `width` or `height` is missing, it is read from the image file.
        """
        existing_path = self._find_image(file_names)
        image_path = existing_path
        if existing_path is None and file_names:
            image_path = self.default_prefix + file_names[-1]
        scene_id = None if image_id is None else str(image_id)
        scene = Scene(id=scene_id, image=image_path, width=width, height=height, objects=[], relations=[])
        if existing_path and not (width and height):
            fill_size(scene, self.reader.open_image(self.reader.root / existing_path))
            self.reader.measured_images.add(existing_path)
        return scene

    def _find_image(self, file_names: tuple[str, ...]) -> str | None:
        """Return the path, relative to the root, of the first file that exists."""
        # os.path is used because pathlib would take longer than all the rest of reading.
        for file_name in file_names:
            for prefix in self.existing_prefixes:
                relative_path = os.path.join(prefix, file_name)  # noqa: PTH118
                if os.path.isfile(os.path.join(self.root, relative_path)):  # noqa: PTH113, PTH118
                    return relative_path
        return None
