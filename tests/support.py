"""Tiny stand-ins for the Hub's models, and ways to run the command."""

import json
import shutil
import string
import subprocess
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file

from vrdzoo import ShapesDataModule
from vrdzoo.cli.main import main
from vrdzoo.data.collation import TrainingCollator
from vrdzoo.models.registry import get_head_class
from vrdzoo.structures.example import PairQuery

BENCHMARKED = ("rvl_bert", "lpga", "onepass")  # by default
HEADS = (*BENCHMARKED, "motifs", "vtranse")
BASELINES = ("frequency", "language", "boxes", "language_boxes")
QUICK = ("trainer.max_epochs=1", "trainer.enable_progress_bar=false")
FP32_OVERRIDES = {"predict": ["precision=32"]} | {
    verb: ["trainer.precision=32"] for verb in ("train", "evaluate", "benchmark", "pretrain")
}
REPOSITORY = Path(__file__).parent.parent


def mark_slow(*values):
    """A further case of a test that has a quicker one. `make test-all` runs it."""
    return pytest.param(*values, marks=pytest.mark.slow)


@dataclass
class TinyModels:
    directory: Path

    @property
    def words(self):
        return {"model": str(self.directory / "bert")}

    def settings(self, name):
        return {
            "rvl_bert": {
                "bert": str(self.directory / "bert"),
                "backbone": str(self.directory / "resnet"),
                "image_size": 64,
            },
            "lpga": {"backbone": str(self.directory / "vgg"), "image_size": 64, "crop_size": 32},
            "onepass": {"backbone": str(self.directory / "dino"), "image_size": 56, "width": 32},
            "motifs": {
                "backbone": str(self.directory / "dino"),
                "image_size": 56,
                "width": 16,
                "pair_width": 64,
            },
            "vtranse": {"backbone": str(self.directory / "dino"), "image_size": 56, "hidden": 64},
            "ready": {"backbone": str(self.directory / "siglip"), "width": 32},
        }.get(name, {})

    def head(self, name, vocabulary, **settings):
        torch.manual_seed(0)
        if settings.get("backbone") == "siglip":
            settings["backbone"] = str(self.directory / "siglip")
        return get_head_class(name)(vocabulary, **{"words": self.words} | self.settings(name) | settings)

    def overrides(self, verb, arguments):
        # A subprocess does not inherit `hide_native_bf16`, so each command states its precision.
        precision = [] if any("precision" in x.lower() for x in arguments) else FP32_OVERRIDES.get(verb, [])
        if verb not in ("train", "benchmark", "pretrain"):
            return precision
        model_overrides = precision + [
            f"{name}.{key}={value}"
            for name in (*HEADS, "ready")
            for key, value in self.settings(name).items()
        ]
        minilm = verb != "pretrain" and not any("word2vec" in x or "words.path" in x for x in arguments)
        return model_overrides + [f"words.model={self.words['model']}"] * minilm


def build_tiny_models(directory):
    import transformers

    torch.manual_seed(0)
    characters = [*string.ascii_lowercase, *string.digits]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "circle", "square", "person", "on", "than"]
    vocabulary += characters + [f"##{piece}" for piece in characters]
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), intermediate_size=64, initializer_range=0.2, **sizes
    )
    transformers.BertForMaskedLM(config).save_pretrained(directory / "bert")
    transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(vocabulary)}).save_pretrained(
        directory / "bert"
    )
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=56, **sizes)).save_pretrained(
        directory / "dino"
    )
    resnet = torchvision.models.resnet18()
    resnet(torch.randn(2, 3, 32, 32))  # gives the batch norms statistics of their own
    vgg = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["A"])
    for layer in vgg:
        if hasattr(layer, "weight"):
            torch.nn.init.kaiming_normal_(layer.weight)
    for name, architecture, state in (
        ("resnet", "resnet18", resnet.state_dict()),
        ("vgg", "vgg11", vgg.state_dict(prefix="features.")),
    ):
        (directory / name).mkdir()
        (directory / name / "config.json").write_text(json.dumps({"architecture": architecture}))
        save_file(state, directory / name / "model.safetensors")
    sizes |= {"intermediate_size": 32, "num_hidden_layers": 1}
    texts = sizes | {"vocab_size": len(vocabulary), "max_position_embeddings": 48}
    config = transformers.SiglipConfig(
        text_config=texts, vision_config=sizes | {"image_size": 32, "patch_size": 8}
    )
    transformers.SiglipModel(config).save_pretrained(directory / "siglip")
    transformers.AutoTokenizer.from_pretrained(directory / "bert").save_pretrained(directory / "siglip")
    return TinyModels(directory)


def build_tiny_detr(library):
    """The Hub's DETR has timm's ResNet, and other detectors have that of transformers."""
    import transformers

    torch.manual_seed(0)
    if library == "timm":
        resnet = transformers.TimmBackboneConfig(backbone="resnet18", out_indices=[4])
    else:
        resnet = transformers.ResNetConfig(
            embedding_size=8,
            hidden_sizes=[8] * 4,
            depths=[1] * 4,
            layer_type="basic",
            out_features=["stage4"],
        )
    sizes = {
        f"{part}_{key}": x for part in ("encoder", "decoder") for key, x in (("layers", 1), ("ffn_dim", 16))
    }
    config = transformers.DetrConfig(backbone_config=resnet, d_model=32, num_queries=3, **sizes)
    return transformers.DetrForObjectDetection(config).eval()


@dataclass
class Command:
    """`vrdzoo ...` with the tiny models. Returns what it printed."""

    tiny: TinyModels | None
    capture: pytest.CaptureFixture

    def arguments(self, verb, *arguments):
        arguments = [str(argument) for argument in arguments]
        return [verb, *(self.tiny.overrides(verb, arguments) if self.tiny else []), *arguments]

    def __call__(self, *arguments):
        self.capture.readouterr()
        main(self.arguments(*arguments))
        return "".join(self.capture.readouterr())

    def get_error(self, *arguments):
        with pytest.raises(SystemExit) as stop:
            self(*arguments)
        assert stop.value.code == 1
        message = self.capture.readouterr().err
        assert "Traceback" not in message
        return message

    def argv(self, *arguments):
        return [sys.executable, "-m", "vrdzoo", *self.arguments(*arguments)]

    def process(self, *arguments, **options):
        done = subprocess.run(self.argv(*arguments), capture_output=True, text=True, timeout=300, **options)
        assert done.returncode == 0 and "nanobind: leaked" not in done.stderr, done.stderr
        return done.stdout


def read_results(directory):
    return json.loads(Path(directory, "metrics.json").read_text())["results"]


def find_metric(directory, **criteria):
    criteria = {"metric": "recall", "top": 50, "k": 1} | criteria
    (record,) = [row for row in read_results(directory) if criteria.items() <= row.items()]
    return record


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, scenes):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(scene) + "\n" for scene in scenes))
    return path


def build_scene(name, relations=((0, "on", 1),), labels=("person", "bike", "hat"), **more):
    """A scene line. A relation may end in its score."""
    objects = [{"label": label, "box": [20 * n, 5, 20 * n + 15, 30 + n]} for n, label in enumerate(labels)]
    rows = [dict(zip(("subject", "predicate", "object", "score"), row, strict=False)) for row in relations]
    return {"id": name, "objects": objects, "relations": rows} | more


def get_shapes_lines(split):
    shapes = ShapesDataModule(images=24)
    return [msgspec.to_builtins(x) | {"image": str(shapes.root / x.image)} for x in shapes.official[split]]


def read_record(directory):
    return json.loads(Path(directory, "run.json").read_text())


def compute_logits(head, *examples_and_pairs):
    """Score each (example, pairs) in one batch."""
    queries = [PairQuery(example, np.array(pairs).reshape(-1, 2)) for example, pairs in examples_and_pairs]
    return head(head.build_predictor().build_batch(queries))


def compute_scores(head, example, pairs, related=False):
    """Return [pairs, predicates]; with `related`, the probabilities given that the pair is related."""
    pair_scores = head.build_predictor().score_query(PairQuery(example, np.array(pairs)))
    return pair_scores.scores[:, 1:] if related else head.task.get_score_table(pair_scores)[1]


def build_training_batch(head, examples):
    return TrainingCollator(head.task, head.build_batch_builder(None), None)(examples)


def read_weights(path):
    return torch.load(path, "cpu", weights_only=True)["state_dict"]


def has_same_weights(a, b):
    first, second = read_weights(a), read_weights(b)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def copy_with_fixed_weights(tiny, directory):
    """The tiny models with weights that no library's release can change, for stored checkpoints to name."""
    shutil.copytree(tiny.directory, directory)
    for path in Path(directory).glob("*/model.safetensors"):
        state = {}
        for key, value in load_file(path).items():
            random_values = torch.from_numpy(
                np.random.RandomState(zlib.crc32(key.encode())).randn(value.numel())
            )
            if value.ndim > 1:
                random_values *= value[0].numel() ** -0.5 * (1.3 if value.ndim == 4 else 1)
            else:  # gains and variances lie about 1, biases and means about 0
                random_values = 0.1 * random_values + key.endswith(
                    ("weight", "gamma", "running_var", "lambda1")
                )
            state[key] = random_values.view(value.shape).to(value.dtype)
        path.unlink()
        save_file(state, path, {"format": "pt"})
