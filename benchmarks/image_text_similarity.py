"""python benchmarks/image_text_similarity.py SCENE_DIRECTORY: the effect and the cost of SigLIP."""

import random
import sys
from functools import cached_property

import pytorch_lightning as pl
from common import median_seconds, show
from scenes import LABELS, PREDICATES, random_scene

import vrdzoo
from vrdzoo.data.readers.jsonl import Jsonl


class ShuffledImages(Jsonl):
    """Each test scene has the image of another one."""

    @cached_property
    def replacement_images(self) -> dict[str, str]:
        names = [scene.image for scene in self.splits["test"]]
        random.Random(0).shuffle(names)
        return dict(zip(names, names[1:] + names[:1], strict=True))

    def build_image_locator(self):
        return lambda image: self.root / self.replacement_images.get(image, image)


def measure_mean_ap(reader: vrdzoo.Reader) -> float:
    data = vrdzoo.SceneDataModule(reader)
    data.validate_splits = lambda *_, **__: None  # a replacement image has another size
    evaluation = vrdzoo.Evaluation(predicates=reader.predicates)
    trainer = pl.Trainer(logger=False, enable_progress_bar=False, callbacks=[evaluation])
    (metrics,) = trainer.test(vrdzoo.load(), data, verbose=False)
    return metrics["test/predicate/mean_ap"]


if __name__ == "__main__":
    original, shuffled = (measure_mean_ap(reader(sys.argv[1])) for reader in (Jsonl, ShuffledImages))
    print(f"The ready model's mean AP: {original:.2f}; with the images shuffled: {shuffled:.2f}")
    head = vrdzoo.OnePassModule(vrdzoo.Vocabulary(LABELS, PREDICATES), cache_gb=0)
    scene = random_scene(8)
    show("onepass, 800 x 600, 8 objects, nothing cached", median_seconds(lambda: head.predict(*scene), 7))
