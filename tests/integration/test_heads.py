"""What must hold of every head."""

from pathlib import Path

import msgspec
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from support import (
    BASELINES,
    HEADS,
    QUICK,
    build_scene,
    compute_logits,
    compute_scores,
    find_metric,
    mark_slow,
    read_lines,
    read_results,
    write_lines,
)

import vrdzoo as api
from vrdzoo.data.flips import flip_example, map_flipped_predicates
from vrdzoo.structures.example import Example, list_all_pairs
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.scene import Relation, Scene, Vocabulary
from vrdzoo.tasks.ranking import SoftmaxRanking
from vrdzoo.training.settings import HeadSettings

FORMS = [(name, {}) for name in HEADS + BASELINES[1:]] + [
    ("rvl_bert", {"pixels": False}),
    ("rvl_bert", {"regions": "released", "mask_form": "released"}),
    ("lpga", {"backbone_pass": "crop"}),
    *((name, {"backbone": "siglip"}) for name in (*HEADS, "ready")),
]


@pytest.fixture(scope="module")
def data():
    return api.ShapesDataModule(images=24)


@pytest.mark.parametrize(("name", "settings"), FORMS)
@torch.no_grad()
def test_scores_do_not_depend_on_the_batch_the_other_pairs_or_the_order(tiny, data, name, settings):
    head = tiny.head(name, data.vocabulary, **settings).eval()
    example, other = data.examples("train")[0], data.examples("train")[1]
    other.scene.objects[0].label = "a name of many pieces"
    example.scene.objects[2].label = "person"
    pairs = np.array([[0, 1], [2, 0], [1, 1]])
    alone = torch.cat([compute_logits(head, (example, pair)) for pair in pairs])
    together = compute_logits(head, (other, list_all_pairs(3)), (example, pairs))[-3:]
    example.scene.objects.reverse()
    reordered = compute_logits(head, (example, 2 - pairs))
    assert torch.allclose(together, alone, atol=2e-3)
    assert torch.allclose(reordered, alone, atol=2e-3)
    assert not torch.allclose(alone[0], alone[1], atol=2e-3)


@pytest.mark.parametrize("name", HEADS)
def test_pixels_reach_the_scores_and_odd_boxes_stay_finite(checkpoints, name):
    head, torch_image = api.load(checkpoints(name)), torch.rand(3, 60, 90, generator=torch.manual_seed(0))
    boxes, labels = [[5, 5, 5, 5], [-20, 10, 300, 70], [89, 0, 90, 60]], ["circle", "square", "never seen"]
    scores = [
        [row.score for row in head.predict(x, boxes, labels).relations]
        for x in (torch_image, 1 - torch_image)
    ]
    assert np.isfinite(scores).all()
    assert scores[0] != scores[1]
    assert head.predict(torch_image, boxes[:1], labels[:1]).relations == []
    assert head.predict(torch_image, [], []).relations == []


def test_known_pairs_are_renormalised_without_the_background(tiny, data):
    head, example = (
        tiny.head("boxes", data.vocabulary, predicate_loss="softmax").eval(),
        data.examples("train")[0],
    )
    softmax = compute_logits(head, (example, list_all_pairs(3))).softmax(1).detach().numpy()
    assert compute_scores(head, example, list_all_pairs(3)) == pytest.approx(softmax[:, 1:], abs=1e-6)
    assert compute_scores(head, example, list_all_pairs(3), related=True) == pytest.approx(
        softmax[:, 1:] / (1 - softmax[:, :1]), abs=1e-6
    )
    example.scene.objects[0].score, example.scene.objects[1].score = 0.5, 0.2
    assert compute_scores(head, example, list_all_pairs(3))[0] == pytest.approx(
        0.1 * softmax[0, 1:], abs=1e-6
    )


def test_frequency_is_counts_plus_one_pseudo_count(vrdzoo):
    rows = [(0, "on", 1)] * 2 + [(0, "ride", 1)] + [(2, "on", 0)]
    write_lines("data/train.jsonl", [build_scene("a", rows)])
    write_lines("data/test.jsonl", [build_scene("b", rows)])
    vrdzoo("train", "model=frequency", "data=jsonl", "data.root=data", "output=out")
    assert find_metric("out")["hits"] == 3
    head = api.load("out/best.ckpt")
    seen = Example(
        msgspec.convert(build_scene("b", labels=("person", "bike", "unknown")), Scene), LazyImage("")
    )
    expected = [[(2 + 0.75) / 4, (1 + 0.25) / 4], [0.75, 0.25]]
    assert compute_scores(head, seen, [[0, 1], [2, 0]], True) == pytest.approx(np.array(expected), abs=1e-3)
    head.balance = 1.0  # divides by the smoothed counts, 4 and 2
    assert compute_scores(head, seen, [[2, 0]], True)[0] == pytest.approx([0.6, 0.4], abs=1e-3)


@pytest.mark.parametrize("name", HEADS)
def test_a_plain_trainer_fits_and_reloads(tiny, data, tmp_path, name):
    head = tiny.head(name, data.vocabulary)
    trainer = pl.Trainer(max_epochs=1, default_root_dir=tmp_path, logger=False, enable_progress_bar=False)
    trainer.fit(head, data)
    (logged,) = trainer.test(head, data, verbose=False)
    restored = type(head).load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert trainer.test(restored, data, verbose=False) == [logged]
    assert "test/predicate/recall@50/k=1" in logged
    assert not any(
        ".net." in key for key in restored.checkpoint()["state_dict"]
    )  # the Hub's weights are not copied


def test_a_plain_trainer_needs_no_number_of_epochs(tiny, data):
    trainer = pl.Trainer(max_steps=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(tiny.head("boxes", data.vocabulary), data)
    assert trainer.global_step == 2


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.slow
def test_each_head_can_fit_one_batch(vrdzoo, name):
    vrdzoo(
        "train",
        f"model={name}",
        "debug=overfit",
        "data.images=24",
        "data.batch_size=2",
        "trainer.max_epochs=150" if name == "rvl_bert" else "trainer.max_epochs=60",
        "output=out",
    )
    assert find_metric("out", split="train")["value"] >= 85


@pytest.mark.parametrize("name", [*HEADS, "frequency"])
def test_batches_without_pairs_train(vrdzoo, name):
    lines = [
        build_scene(0, [], labels=[]),
        build_scene(1, [], labels=["cat"]),
        build_scene(2, []),
        build_scene(3),
        build_scene(4, [(0, "near", 0)], labels=["cat"]),
    ]
    write_lines("data/train.jsonl", lines)
    write_lines("data/test.jsonl", [line | {"id": f"test {line['id']}"} for line in lines])
    vrdzoo(
        "train",
        f"model={name}",
        "data=jsonl",
        "data.root=data",
        "data.batch_size=1",
        "data.val_fraction=0",
        "pixels=false",
        *QUICK,
        "output=out",
    )
    assert find_metric("out", k=2)["hits"] == 2


def build_test_example(*rows, labels=("person", "bike", "hat")):
    return Example(
        msgspec.convert(build_scene("a", rows, labels, width=100, height=50), Scene), LazyImage("")
    )


def test_a_flip_swaps_left_and_right_or_is_not_made():
    predicates = map_flipped_predicates(
        ("left of", "right of", "upright on", "on the left", "toleftof", "torightof")
    )
    assert predicates["toleftof"] == "torightof"
    mirrored = flip_example(build_test_example((0, "left of", 1), (1, "upright on", 2)), predicates)
    assert mirrored.scene.relations == [Relation(0, "right of", 1), Relation(1, "upright on", 2)]
    assert mirrored.scene.objects[0].box == (85, 5, 100, 30)
    assert mirrored.photo.flipped
    for unsafe in (
        build_test_example((0, "on the left", 1)),
        build_test_example((0, "left of", 1), labels=("left hand", "cup")),
    ):
        assert flip_example(unsafe, predicates) is unsafe


def test_a_users_own_data_is_not_flipped_by_default(tiny, tmp_path):
    write_lines(tmp_path / "train.jsonl", [build_scene("a", [(0, "west of", 1)])])
    for options, flips in (({}, False), ({"flip_safe": True}, True)):
        assert tiny.head("boxes", api.JsonlDataModule(tmp_path, **options).vocabulary).flips_images == flips


def test_negatives_are_distinct_unannotated_pairs():
    example = build_test_example((0, "on", 1), (0, "on", 1), (0, "near", 1), (2, "near", 2))
    for negatives, count in ((1.0, 2), (99.0, 5), (0.0, 0)):
        query, targets = SoftmaxRanking(("on", "near"), negatives, 128, 256).sample_pairs(
            example, np.random.default_rng(0)
        )
        targets_by_pair = dict(zip(map(tuple, query.pairs.tolist()), targets.tolist(), strict=True))
        assert (targets_by_pair.pop((0, 1)), targets_by_pair.pop((2, 2))) == ([0, 2, 1], [0, 0, 1])
        assert list(targets_by_pair.values()) == [[1, 0, 0]] * count
        assert all(subject != target for subject, target in targets_by_pair)


def test_the_schedules():
    linear, step = HeadSettings(warmup_steps=10), HeadSettings(schedule="step", warmup_steps=0)
    assert [linear.compute_lr_factor(n, 110, 10) for n in (0, 9, 60, 110)] == [0.1, 1, 0.5, 0]
    assert [step.compute_lr_factor(n, 450, 10) for n in (149, 150, 300)] == pytest.approx([1, 0.3, 0.09])
    assert [HeadSettings(epochs=20, max_steps=1000).compute_epoch_count(n) for n in (10, 100, 5000)] == [
        20,
        10,
        3,
    ]


def test_word2vec_phrases_case_and_missing_words(tmp_path):
    (path := tmp_path / "vectors.txt").write_text(
        "\ufeff4 2\r\ntraffic 2 0\r\nlight 0 5\r\nParis 3 4\r\ntrash_can 0 -1\r\n"
    )
    words = {"name": "word2vec", "path": str(path)}
    head = api.LPGAModule(
        Vocabulary(("traffic light", "paris", "trash can"), ("on",)), pixels=False, words=words
    )
    expected = torch.tensor([[0.5**0.5, 0.5**0.5], [0.6, 0.8], [0, -1]])
    assert torch.allclose(head.word_table(head.vocabulary.objects), expected, atol=1e-3)
    with pytest.raises(api.InputError, match="no vector for 'zebra'"):
        api.LPGAModule(Vocabulary(("zebra",), ("on",)), pixels=False, words=words)
    torch.save(head.checkpoint(), tmp_path / "head.ckpt")
    path.unlink()
    restored, boxes = api.load(tmp_path / "head.ckpt"), [[0, 0, 5, 5], [3, 3, 9, 9]]
    assert restored.predict(None, boxes, ["Paris", "trash can"]) == head.predict(
        None, boxes, ["paris", "trash can"]
    )
    with pytest.raises(api.InputError, match="no word2vec vector for 'cat'"):
        restored.predict(None, boxes, ["cat", "paris"])


@pytest.mark.parametrize("true_false", [False, mark_slow(True)])
@pytest.mark.parametrize("name", HEADS)
def test_each_head_solves_held_out_shapes_from_pixels(vrdzoo, tiny, name, true_false):
    """With random frozen backbones, so the features hold little but brightness. Chance is 33 or 50."""
    # A random BERT has to train, and random mixes of coordinates would drown its few channels.
    bert = f"backbone={tiny.directory}/dino visual_gain=0.3 inputs_lr=0 visual_lr=1 lr=0.003 epochs=25"
    bert += " finetune_bert=true"
    overrides = [f"rvl_bert.{setting}" for setting in bert.split()]
    arguments = (
        "data.images=120",
        "data.batch_size=4",
        f"data.true_false={true_false}",
        f"{name}.image_size=144",
        "model.epochs=12",
    )
    vrdzoo("train", f"model={name}", *arguments, *overrides, "top=[50]", "output=out")
    assert read_results("out")[0]["value"] >= 85


def test_binary_predictions_match_the_training_labels(vrdzoo):
    def lines(split):
        rows = [{"subject": s, "predicate": "on", "object": 1 - s, "holds": not s} for s in (0, 1)]
        return [build_scene(f"{split}{n}") | {"relations": rows} for n in range(4)]

    write_lines("data/train.jsonl", lines("train"))
    only_here = {"subject": 0, "predicate": "under", "object": 1, "holds": True}
    write_lines("data/test.jsonl", [*lines("test"), build_scene("odd") | {"relations": [only_here]}])
    printed = vrdzoo("train", "model=frequency", "data=jsonl", "data.root=data", "output=out")
    assert (read_results("out")[0]["hits"], read_results("out")[0]["total"]) == (8, 9)
    assert "knows 1 of the data's 2 predicates" in printed
    vrdzoo("predict", "checkpoint=out/best.ckpt", "input=data/train.jsonl", "output=predicted")
    first, second = read_lines("predicted/predictions.jsonl")[0]["relations"]
    assert (first["holds"], second["holds"]) == (True, False) and first["score"] > 0.8 > 0.2 > second["score"]


@pytest.mark.parametrize("name", ["lpga", "frequency"])
def test_bare_loaders_train_and_test(tiny, data, name):
    head = tiny.head(name, data.vocabulary)
    trainer = pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    bare = api.ShapesDataModule(images=24)
    trainer.fit(head, bare.train_dataloader(), bare.val_dataloader())
    (alone,), (fed,) = (
        trainer.test(head, bare.test_dataloader(), verbose=False),
        trainer.test(head, data, verbose=False),
    )
    assert alone.items() <= fed.items()


def test_a_subclass_never_comes_back_as_its_parent(tiny, data, tmp_path):
    class Contrary(api.LPGAModule):
        def pair_logits(self, batch, encoded):
            return -super().pair_logits(batch, encoded)

    head, boxes = Contrary(data.vocabulary, pixels=False, words=tiny.words), [[0, 0, 9, 9], [5, 5, 20, 20]]
    torch.save(head.checkpoint(), path := tmp_path / "own.ckpt")
    for load in (api.load, api.LPGAModule.load_from_checkpoint):
        with pytest.raises(api.InputError, match="Contrary"):
            load(path)
    again = Contrary.load_from_checkpoint(path)
    assert again.predict(None, boxes, ["a", "b"]) == head.predict(None, boxes, ["a", "b"])


def test_frequencys_checkpoint_follows_the_triplets_seen(vrdzoo):
    def line(n):
        return build_scene(
            n, [(0, f"p{n % 1000}", 1)], [f"thing {(7 * n + 31 * x) % 3000}" for x in range(6)]
        )

    write_lines("data/train.jsonl", map(line, range(3000)))
    write_lines("data/test.jsonl", [line(5) | {"id": "test"}])
    vrdzoo(
        "train",
        "model=frequency",
        "data=jsonl",
        "data.root=data",
        "data.val_fraction=0",
        "trainer.max_steps=1",
        "output=out",
    )
    assert Path("out/best.ckpt").stat().st_size < 1e6
    assert find_metric("out")["value"] == 100
