"""The settings that every head has. `--help` prints the comments."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from vrdzoo.errors import NonNegativeInt, PositiveInt

NonNegativeFloat = Annotated[float, Meta(ge=0)]
Schedule = Literal["linear", "cosine", "constant", "step"]
PredicateLoss = Literal["softmax", "sigmoid"]
Prompt = Annotated[str, Meta(pattern="PREDICATE")]
Optimizer = Literal["adamw", "adam", "sgd"]
type RunProperties = dict[str, object]  # such as the number of epochs and the batch size, as they ran

MIN_EPOCHS = 3
STEP_DECAY_EPOCHS = 15
STEP_DECAY_FACTOR = 0.3
SIGLIP = "google/siglip-base-patch16-224"
PAPER_TRAINING_SPLIT = {"val_fraction": 0, "train_limit": None, "train_on_valid": True}  # in every paper
DEFAULT_PROMPT = "a photo of a person PREDICATE something"


class HeadSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The training settings of a head. A subclass's fields become further `model.*` settings.

    Example:
        >>> class BilinearSettings(HeadSettings, kw_only=True, frozen=True):
        ...     rank: int = 16
    """

    epochs: PositiveInt = 20  # passes over the training split
    max_steps: PositiveInt | None = 12000  # limits the epochs, but not below 3; null: no limit
    optimizer: Optimizer = "adamw"  # or adam, whose weight decay is coupled; or sgd, with a momentum of 0.9
    lr: NonNegativeFloat = 1e-3  # the learning rate after warm-up; scaled with data.batch_size=null
    weight_decay: NonNegativeFloat = 0.01  # of every trainable tensor
    schedule: Schedule = "linear"  # or cosine, both down to 0; constant; or step: times 0.3 every 15 epochs
    warmup_steps: NonNegativeInt = 500  # but at most a tenth of the run
    clip: NonNegativeFloat | None = 1.0  # the maximum gradient norm
    predicate_loss: PredicateLoss = "softmax"  # or sigmoid, under which several predicates can be true
    negatives: NonNegativeFloat = 1.0  # unrelated pairs sampled per annotated pair; 0: no background class
    max_positives: PositiveInt = 128  # annotated pairs sampled per image
    max_pairs: PositiveInt = 256  # negatives are added only up to this many pairs per image
    flip: bool | None = None  # flip half the images, if data.flip_safe; null: if it costs no features
    compile: bool = False  # train through torch.compile
    name_objects: bool = False  # also train an object classifier; protocols=[sgcls] implies it
    naming_backbone: str | None = None  # that classifier's backbone; null: the head's, or else SigLIP
    naming_lr: NonNegativeFloat = 0.1  # that classifier's learning rate

    visual_settings: ClassVar[tuple[str, ...]] = ()  # those that have no effect with pixels=false
    architecture_settings: ClassVar[tuple[str, ...]] = ()  # those that `init=` takes from its checkpoint
    min_steps_per_epoch: ClassVar[int] = 48  # `train` keeps this many when it raises the batch size
    gains_from_cpu_batches: ClassVar[bool] = False  # a CPU trains it faster in larger batches, as a GPU does

    def find_error(self, pixels: bool) -> str | None:
        """Return why no head can be built from these settings, or None."""
        return None

    def is_lightweight(self) -> bool:
        """Whether a step needs so little memory that larger batches, and features on the device, fit too."""
        return False

    def compute_epoch_count(self, steps_per_epoch: float) -> int:
        if self.max_steps is None:
            return self.epochs
        return min(self.epochs, max(MIN_EPOCHS, math.ceil(self.max_steps / steps_per_epoch)))

    def compute_warmup_steps(self, total_steps: int) -> int:
        return min(self.warmup_steps, total_steps // 10)

    def compute_lr_factor(self, step: int, total_steps: int, steps_per_epoch: int) -> float:
        warmup_steps = self.compute_warmup_steps(total_steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        remaining_fraction = max(0.0, (total_steps - step) / max(1, total_steps - warmup_steps))
        match self.schedule:
            case "linear":
                return remaining_fraction
            case "cosine":
                return (1 - math.cos(math.pi * remaining_fraction)) / 2
            case "step":
                return STEP_DECAY_FACTOR ** (step // steps_per_epoch // STEP_DECAY_EPOCHS)
        return 1.0


class NetworkSettings(HeadSettings, kw_only=True, frozen=True):
    """The settings of a `NetworkHead`, which has a vision backbone.

    Example:
        >>> class MySettings(NetworkSettings, kw_only=True, frozen=True):
        ...     backbone: str = "facebook/dinov2-small"
    """

    predicate_loss: PredicateLoss = "sigmoid"  # several predicates of a pair can be true; or softmax
    finetune_backbone: bool = False  # train the backbone too, which bypasses the feature cache
    prompt: Prompt | None = DEFAULT_PROMPT  # a SigLIP backbone adds each pair's similarity to it; null: none
    prompt_scale: NonNegativeFloat = 1.0  # the initial weight of that similarity in the logits
    backbone: str = SIGLIP  # any vision model of timm or transformers
    image_size: PositiveInt = 252  # the maximum long side, unless the backbone has a fixed input size

    visual_settings: ClassVar[tuple[str, ...]] = (
        "backbone",
        "image_size",
        "visual_scale",
        "visual_gate",
        "finetune_backbone",
        "prompt",
        "prompt_scale",
    )


def list_departures(paper: Mapping[str, object], actual: Mapping[str, object]) -> list[str]:
    """Describe each value of `actual`, the settings and the run's properties, that differs from the paper."""
    return [
        f"{name}={actual[name]} (paper: {value})"
        for name, value in {**paper, **PAPER_TRAINING_SPLIT}.items()
        if actual.get(name, value) != value
    ]
