"""Inferring whether a dataset's boxes fit its images as stored, or after their EXIF rotation."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from vrdzoo.errors import format_truncated_list
from vrdzoo.structures.image import ImageMetadata
from vrdzoo.structures.scene import Scene
from vrdzoo.structures.validation import has_matching_size


@dataclass
class FrameEvidence:
    """How many of a dataset's declared sizes support each coordinate frame: upright or as stored."""

    image_count: int = 0
    rotated_names: list[str] = field(default_factory=list)  # scenes whose image has an EXIF rotation or flip
    upright_count: int = 0  # scenes whose declared size matches only the upright image
    stored_count: int = 0  # scenes whose declared size matches only the stored image

    @property
    def is_ambiguous(self) -> bool:
        return bool(self.rotated_names) and self.upright_count == self.stored_count

    def describe_ambiguity(self) -> str:
        return (
            f"{len(self.rotated_names):,} of {self.image_count:,} images have an EXIF rotation "
            f"({format_truncated_list(self.rotated_names, 3)}), and the sizes do not tell which frame the "
            "boxes are in. Add data.upright=true if they were drawn on the images as a browser shows them, "
            "or data.upright=false if they fit the pixels as stored."
        )


def collect_frame_evidence(images: Iterable[tuple[Scene, ImageMetadata, bool]]) -> FrameEvidence:
    """Compare the declared sizes with the sizes of the images that have an EXIF rotation.

    Args:
        images: Each scene, its image's header, and whether the annotation file declares the scene's size.
    """
    evidence = FrameEvidence()
    for scene, header, declares_size in images:
        evidence.image_count += 1
        if header.orientation == 1:
            continue
        evidence.rotated_names.append(scene.name)
        if not declares_size:
            continue
        matches_upright = has_matching_size(scene, header.size(upright=True))
        matches_stored = has_matching_size(scene, header.size(upright=False))
        if matches_upright and not matches_stored:
            evidence.upright_count += 1
        elif matches_stored and not matches_upright:
            evidence.stored_count += 1
    return evidence
