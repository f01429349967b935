"""Every shipped config builds the modules that it describes, and trains all of them."""

import inspect

import pytest
import torch
from support import BASELINES, HEADS, QUICK, REPOSITORY, build_training_batch, read_record, read_weights

from vrdzoo import ShapesDataModule
from vrdzoo.cli.arguments import Command
from vrdzoo.cli.compose import compose_jobs
from vrdzoo.files import flatten_settings
from vrdzoo.models.registry import get_head_class
from vrdzoo.training.warm_start import resolve_settings
from vrdzoo.workflows.sweep import import_workflow

EXPERIMENTS = sorted(
    path.stem for path in (REPOSITORY / "conf/experiment").glob("*.yaml") if "search" not in path.stem
)
TABLES = sorted(path.stem for path in (REPOSITORY / "conf/table").glob("*.yaml"))
FINETUNING = [
    "model=rvl_bert model.finetune_bert=true model.finetune_backbone=true",
    "model=lpga model.finetune_backbone=true",
    "model=onepass model.finetune_backbone=true",
]


def compose_arguments(overrides, subcommand="train"):
    return compose_jobs(Command(subcommand, overrides.split()))[0].arguments


def build_head(tiny, overrides):
    config = compose_arguments(overrides)
    settings = config["model"]
    name = settings.pop("name")
    data = ShapesDataModule(images=24, true_false=config["data"]["name"] == "spatialsense")
    head = tiny.head(name, data.vocabulary, pixels=config["pixels"], **settings | tiny.settings(name))
    return head, data


@pytest.mark.parametrize(
    "overrides",
    [f"experiment={name}" for name in EXPERIMENTS]
    + [f"model={name} pixels={pixels}" for name in HEADS for pixels in ("true", "false")]
    + [f"model={name}" for name in BASELINES[1:]]
    + FINETUNING,
)
def test_trainable_parameters_get_gradients_and_frozen_ones_do_not_move(tiny, overrides):
    head, data = build_head(tiny, overrides)
    frozen = {name: tensor for name, tensor in head.named_parameters() if not tensor.requires_grad}
    frozen |= {name: tensor for name, tensor in head.named_buffers() if ".net." in name}
    initial_values = {name: tensor.clone() for name, tensor in frozen.items()}
    optimizer = torch.optim.AdamW(head.build_parameter_groups(), weight_decay=0.1)
    examples = [data.examples("train")[index] for index in range(3)]
    head.train().loss(*build_training_batch(head, examples)).backward()
    optimizer.step()

    trainable = {name: tensor for name, tensor in head.named_parameters() if tensor.requires_grad}
    assert {tensor for group in optimizer.param_groups for tensor in group["params"]} == set(
        trainable.values()
    )
    assert [name for name, tensor in trainable.items() if tensor.grad is None or not tensor.grad.any()] == []
    assert [name for name, tensor in frozen.items() if not torch.equal(tensor, initial_values[name])] == []


@pytest.mark.parametrize(
    ("experiment", "absent"),
    [
        ("rvl_bert_vl", {"spatial", "attention"}),
        ("rvl_bert_vl_s", {"attention"}),
        ("rvl_bert_paper", set()),
        ("lpga_baseline", {"spatial", "channel", "language", "position"}),
        ("lpga_spatial", {"channel", "language"}),
        ("lpga_channel", {"spatial"}),
        ("lpga_lr", {"position"}),
        ("lpga_pr", {"language"}),
    ],
)
def test_disabled_module_is_not_built(tiny, experiment, absent):
    head, _ = build_head(tiny, f"experiment={experiment}")
    optional = (
        {"spatial", "channel", "language", "position"} if head.name == "lpga" else {"spatial", "attention"}
    )
    assert optional - dict(head.network.named_children()).keys() == absent


@pytest.mark.parametrize("subcommand", ["train", "evaluate", "predict", "score", "inspect", "import"])
def test_python_and_the_command_line_have_the_same_defaults(subcommand):
    parameters = inspect.signature(import_workflow(subcommand)).parameters
    path_keys = [key for key in ("checkpoint", "input", "predictions", "source") if key in parameters]
    arguments = compose_arguments(" ".join(f"{key}=path" for key in path_keys), subcommand)
    defaults = {
        key: value for key, value in arguments.items() if key not in path_keys and not isinstance(value, dict)
    }
    defaults.pop("parallel", None)
    assert defaults == {key: parameters[key].default for key in defaults}


@pytest.mark.parametrize(
    ("experiment", "reference", "changed"),
    [
        ("rvl_bert_basic", "rvl_bert_vl", {"vl_knowledge", "init_parts"}),
        ("rvl_bert_vl", "rvl_bert_vl_s", {"spatial"}),
        ("rvl_bert_vl_s", "rvl_bert_paper", {"mask_attention"}),
        ("rvl_bert_bce", "rvl_bert_paper", {"mask_loss"}),
        ("rvl_bert_add3", "rvl_bert_paper", {"fusion", "alpha"}),
        ("lpga_baseline", "lpga_spatial", {"spatial_attention"}),
        ("lpga_spatial", "lpga_paper", {"channel_attention"}),
        ("lpga_channel", "lpga_paper", {"spatial_attention"}),
        ("lpga_lr", "lpga_paper", {"position"}),
        ("lpga_pr", "lpga_paper", {"language"}),
    ],
)
def test_ablation_changes_only_the_ablated_settings(experiment, reference, changed):
    def resolve_config(name):
        config = compose_arguments(f"experiment={name}")
        head = get_head_class(config["model"].pop("name"))
        return flatten_settings(config | {"model": resolve_settings(head, config["model"], None)})

    ablated_config = resolve_config(experiment)
    reference_config = resolve_config(reference)
    different_keys = {key for key, value in ablated_config.items() if value != reference_config[key]}
    assert different_keys == {"label", *(f"model.{key}" for key in changed)}


def test_departures_use_the_effective_settings_of_the_run(vrdzoo):
    vrdzoo(
        "train",
        "model=rvl_bert",
        "data.images=24",
        "trainer.max_epochs=4",
        "model.spatial=false",
        "output=out",
    )
    assert set(read_record("out")["departures"]) > {
        "epochs=4 (paper: 60)",
        "batch_size=8 (paper: 1)",
        "warmup_steps=1 (paper: 500)",  # a tenth of its 12 steps
        "clip=1.0 (paper: None)",
        "max_positives=128 (paper: 8)",
        "spatial=False (paper: True)",
    }
    vrdzoo("train", "model=rvl_bert", "data.images=6", "data.true_false=true", *QUICK, "output=binary")
    assert {"epochs=1 (paper: 45)", "loss=sigmoid (paper: softmax)"} < set(
        read_record("binary")["departures"]
    )


@pytest.mark.parametrize("table", TABLES)
def test_table_names_shipped_experiments(table):
    assert set() < set(compose_arguments(f"table={table}", "benchmark")["experiments"]) <= set(EXPERIMENTS)


def test_tuned_recipe_sets_only_the_settings_that_define_each_row():
    for experiment in set(EXPERIMENTS) - {"rvl_bert_released"}:
        config = compose_arguments(f"experiment={experiment} recipe=tuned")
        rvl_bert_keys = {
            "vl_knowledge",
            "init_parts",
            "spatial",
            "mask_attention",
            "mask_loss",
            "fusion",
            "alpha",
        }
        assert config["model"].keys() <= {
            "name",
            "spatial_attention",
            "channel_attention",
            "language",
            "position",
            *rvl_bert_keys,
        }
        assert (config["words"]["name"], config["data"]["batch_size"]) == ("minilm", None)
        assert not config["model"].get("vl_knowledge") and "VL" not in config["label"]
    config = compose_arguments("experiment=rvl_bert_vl_s recipe=tuned init=vl.ckpt model.lr=0.5")
    assert (config["label"], config["model"]["vl_knowledge"], config["model"]["lr"]) == ("+VL+S", True, 0.5)


def test_tuned_table_starts_from_text_bert(vrdzoo, tmp_path):
    vrdzoo("benchmark", "table=rvl_bert_2", "recipe=tuned", "data.images=6", *QUICK, "output=out")
    rows = {path.name: read_record(path)["settings"] for path in (tmp_path / "out").glob("experiment=*")}
    assert {name: (row["spatial"], row["mask_attention"], row["lr"]) for name, row in rows.items()} == {
        "experiment=Basic,seed=0": (False, False, 1e-3),
        "experiment=+S,seed=0": (True, False, 1e-3),
        "experiment=+S+M,seed=0": (True, True, 1e-3),
    }
    effects = (tmp_path / "out/report.md").read_text().split("### Effects")[1]
    assert "| spatial=True | +S | Basic |" in effects and "| mask_attention=True | +S+M | +S |" in effects


@pytest.mark.slow
def test_vl_row_needs_vl_weights_and_pretraining_supplies_them(vrdzoo, tmp_path, checkpoints):
    small = ("data=shapes", "data.images=6", "model.region_grid=7", *QUICK)
    for init in ("null", checkpoints("rvl_bert")):  # text-only BERT, with or without training
        assert "visual-linguistic weights" in vrdzoo.get_error(
            "train", "experiment=rvl_bert_vl", *small, f"init={init}"
        )
    vrdzoo("pretrain", *small, "model.finetune_backbone=true", "model.layers=1", "output=pre")
    vrdzoo("benchmark", "table=rvl_bert_2", *small, "init=pre/model.ckpt", "output=table")

    pretrained = read_weights("pre/model.ckpt")["model.network.visual_embeddings.project.weight"]
    resnet = read_weights("pre/model.ckpt")["model.backbone.net.conv1.weight"]
    for row, inherits in (("basic", False), ("vl", True), ("vl_s", True), ("paper", True)):
        trained = read_weights(f"table/experiment=rvl_bert_{row},seed=0/best.ckpt")
        assert torch.equal(trained["model.backbone.net.conv1.weight"], resnet)  # also in the Basic row
        assert read_record(f"table/experiment=rvl_bert_{row},seed=0")["settings"]["layers"] == 1
        assert torch.equal(trained["model.network.visual_embeddings.project.weight"], pretrained) == inherits
    assert (
        "| vl_knowledge=True, init_parts=all | rvl_bert_vl | rvl_bert_basic |"
        in (tmp_path / "table/report.md").read_text()
    )
    assert "init=" in vrdzoo.get_error("evaluate", "checkpoint=pre/model.ckpt")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("experiment=lpga_paper", {"model.warmup_steps": 0}),
        ("experiment=rvl_bert_vl data=vrd", {"model.epochs": 60, "data.batch_size": 1}),
        (
            "experiment=rvl_bert_vl data=spatialsense",
            {"model.epochs": 45, "data.batch_size": 8, "data.train_on_valid": True},
        ),
        ("experiment=rvl_bert_vl data=spatialsense model.epochs=2", {"model.epochs": 2}),
        ("trainer=gpu trainer.devices=2", {"trainer.accelerator": "gpu", "trainer.devices": 2}),
        ("trainer=ddp", {"trainer.strategy": "ddp", "trainer.devices": "auto"}),
    ],
)
def test_config_groups_set_the_papers_schedule_and_the_trainer(overrides, expected):
    assert expected.items() <= flatten_settings(compose_arguments(overrides)).items()


def test_departures_list_held_out_images_and_the_architecture(vrdzoo):
    arguments = ("train", "model=motifs", "pixels=false", "data.images=12", *QUICK)
    vrdzoo(*arguments, "output=held-out")
    vrdzoo(*arguments, "data.val_fraction=0", "output=all")
    assert set(read_record("held-out")["departures"]) - set(read_record("all")["departures"]) == {
        "val_fraction=0.1 (paper: 0)"
    }
    assert "context=one biLSTM (paper: stacked highway LSTMs)" in read_record("all")["departures"]


@pytest.mark.parametrize(
    ("table", "expected_rows"),
    [("lpga_1", {"Channel_attention", "LR", "PR"}), ("rvl_bert_2", {"Basic", "+S"})],
)
def test_table_without_pixels_skips_duplicate_rows(vrdzoo, tmp_path, table, expected_rows):
    arguments = (f"table={table}", "recipe=tuned", "pixels=false", "data.images=6", *QUICK, "output=out")
    assert "Skipping" in vrdzoo("benchmark", *arguments)
    rows = {path.name.removeprefix("experiment=").split(",")[0] for path in tmp_path.glob("out/experiment=*")}
    assert rows == expected_rows


def test_visual_setting_has_no_effect_without_pixels(vrdzoo, tmp_path):
    sweep = ("model.mask_attention=true,false", "model.spatial=true,false", "pixels=false", "data.images=6")
    vrdzoo("train", "-m", "model=rvl_bert", *sweep, *QUICK, "output=out")
    vrdzoo("report", "runs=out")
    effects = (tmp_path / "out/report.md").read_text().split("### Effects")[1]
    assert "| spatial=True |" in effects and "| mask_attention=True |" not in effects
