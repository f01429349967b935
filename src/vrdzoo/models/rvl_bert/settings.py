"""RVL-BERT's settings. `--help` prints the comments."""

from typing import ClassVar, Literal

from vrdzoo.errors import PositiveInt, Probability
from vrdzoo.training.settings import NetworkSettings, NonNegativeFloat

Form = Literal["paper", "released"]


class Settings(NetworkSettings, kw_only=True, frozen=True):
    epochs: PositiveInt = 7
    negatives: NonNegativeFloat = 0.25
    bert: str = "google-bert/bert-base-uncased"  # a BERT of transformers, with its tokenizer
    layers: PositiveInt | None = None  # keep only BERT's first layers; null: all
    visual_layers: PositiveInt | None = 1  # the last layers, which read the image; null: all, as in the paper
    finetune_bert: bool = False  # train it too
    frozen_dropout: bool = False  # keep dropout on in the frozen parts, as the released code does
    backbone: str = "timm/resnet50.a1_in1k"  # any of timm or transformers; caffe-resnet101 comes with init=
    res5: bool = True  # a timm ResNet's last stage runs on each region; false: pool its map, like any other's
    image_size: PositiveInt = 384  # the maximum long side of an image
    short_side: PositiveInt | None = (
        None  # scale to this as far as image_size allows; null: shrink to that alone
    )
    least_side: PositiveInt | None = 192  # with res5 and no short_side: the minimum short side
    region_grid: Literal[7, 14] = 7  # of RoIAlign before res5; the paper's is 14
    vl_knowledge: bool = False  # "+VL": needs init=, and freezes the visual inputs that come with it
    init_parts: Literal["all", "backbone"] = "all"  # what init= supplies; backbone: start from text BERT
    visual_gain: NonNegativeFloat = 0.05  # the regions' initial LayerNorm gain; the words' is a tenth of it
    visual_gate: bool = True  # held-out training images decide how much the pixels count
    inputs_lr: NonNegativeFloat = 0.1  # lr multiplier of the region projection and the words' visual gain
    visual_lr: NonNegativeFloat = 0.1  # and of mask attention, the regions' gain and fine-tuned parts
    regions: Form = "paper"  # subject, object (and union if true/false); released: the image and all three
    ordered_regions: bool = True  # a position for each region; as released they share one
    mask_attention: bool = True  # eqs. 5-9
    mask_form: Form = "paper"  # or released: batch norm for eq. 5's ReLU, and a W2 for each role
    mask_width: PositiveInt | None = 128  # of eqs. 5-7, between two more linear layers; null: BERT's own
    mask_gain: NonNegativeFloat = 3.0  # the scale of a word's attended feature, relative to the image's
    mask_loss: Literal["mse", "bce"] = "mse"  # or bce, which treats the 0-1 mask as logits
    mask_weight: NonNegativeFloat = 0.02  # of that loss; at 1 it dominates the predicate loss's gradient
    spatial: bool = True  # eqs. 10-11
    relative_boxes: bool = True  # eq. 10 also reads each box relative to the other
    fusion: Literal["concat", "add"] = "concat"  # or add: alpha * C_so + (1 - alpha) * h_so
    alpha: Probability = 0.5  # with fusion=add
    classifier: Form = "paper"  # two layers; released: four
    standardise: bool = True  # h_so, by running statistics
    dropout: Probability = 0.3  # in the classifier

    visual_settings: ClassVar = (
        *NetworkSettings.visual_settings,
        *("visual_layers", "res5", "short_side", "least_side", "region_grid", "regions", "ordered_regions"),
        *("visual_gain", "inputs_lr", "mask_attention", "mask_form", "mask_width", "mask_gain", "mask_loss"),
        "mask_weight",
    )

    def is_lightweight(self) -> bool:
        is_small = self.visual_layers == 1 and self.mask_width is not None
        return is_small and not (self.finetune_backbone or self.finetune_bert)


# What the pretrained weights of BERT and the ResNet depend on, and what a trained head's depend on besides.
PRETRAINED_SHAPE = (
    *("bert", "layers", "visual_layers", "backbone", "res5"),
    *("image_size", "short_side", "least_side", "region_grid"),
)
TRAINED_SHAPE = (
    *("regions", "ordered_regions", "mask_form", "mask_width", "mask_gain", "relative_boxes"),
    *("classifier", "standardise", "visual_gate", "predicate_loss"),
)

# The network of VL-BERT's and RVL-BERT's released files.
RELEASED = {
    "visual_layers": None,
    "backbone": "caffe-resnet101",
    "image_size": 1000,
    "short_side": 600,
    "region_grid": 14,
    "vl_knowledge": True,
    "regions": "released",
    "ordered_regions": False,
    "mask_form": "released",
    "mask_weight": 1.0,
    "relative_boxes": False,
    "mask_width": None,
    "mask_gain": 1.0,
    "classifier": "released",
    "standardise": False,
    "visual_gate": False,
    "dropout": 0.5,
    "predicate_loss": "softmax",
}

PAPER = {
    **{key: RELEASED[key] for key in ("backbone", "image_size", "short_side", "region_grid", "vl_knowledge")},
    "bert": "google-bert/bert-base-uncased",
    "layers": None,
    "visual_layers": None,
    "pixels": True,
    "finetune_bert": False,
    "finetune_backbone": False,
    "init_parts": "all",
    "regions": "paper",
    "ordered_regions": True,
    "mask_attention": True,
    "mask_form": "paper",
    "mask_weight": 1.0,
    "relative_boxes": False,
    "mask_width": None,
    "mask_gain": 1.0,
    "mask_loss": "mse",
    "spatial": True,
    "fusion": "concat",
    "classifier": "paper",
    "standardise": False,
    "visual_gate": False,
    "optimizer": "adam",
    "lr": 1e-4,
    "inputs_lr": 1.0,
    "visual_lr": 1.0,
    "weight_decay": 1e-4,
    "schedule": "constant",
    "warmup_steps": 500,
    "clip": None,
    "flip": False,
}
# The paper gives no batch size: these are the released configurations'.
PAPER_BY_TASK: dict[str, dict] = {
    "rank": {
        "predicate_loss": "softmax",
        "epochs": 60,
        "batch_size": 1,
        "negatives": 3.0,
        "max_positives": 8,
        "max_pairs": 32,
    },
    "judge": {"epochs": 45, "batch_size": 8, "loss": "softmax"},
}
