"""Converting VL-BERT's and RVL-BERT's released checkpoints."""

from typing import Any

import torch
from torch import Tensor

from vrdzoo.backbones.pretrained import fold_batch_norms
from vrdzoo.backbones.regions import build_caffe_resnet101
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.models.rvl_bert.module import RVLBertModule
from vrdzoo.models.rvl_bert.settings import RELEASED
from vrdzoo.structures.predicates import VRD
from vrdzoo.structures.scene import Vocabulary

RESNET = "resnet."  # a temporary prefix, until its batch norms are folded
SPATIALSENSE_PREDICATE_COUNT = 9
SEGMENTS = "bert.net.embeddings.token_type_embeddings.weight"
# From the released keys to those of `RVLBert`.
PREFIXES = {
    "image_feature_extractor.backbone.": RESNET,
    "image_feature_extractor.roi_head_feature_extractor.": f"{RESNET}layer4.",
    "image_feature_extractor.obj_downsample.1.": "visual_embeddings.project.",
    "object_linguistic_embeddings.weight": "visual_embeddings.image_token",
    "vlbert.end_embedding.weight": "visual_embeddings.end_token",
    "vlbert.visual_ln_text.": "visual_embeddings.text_norm.",
    "vlbert.visual_ln_object.": "visual_embeddings.region_norm.",
    "vlbert.word_embeddings.": "bert.net.embeddings.word_embeddings.",
    "vlbert.position_embeddings.": "bert.net.embeddings.position_embeddings.",
    "vlbert.token_type_embeddings.weight": SEGMENTS,
    "vlbert.embedding_LayerNorm.": "bert.net.embeddings.LayerNorm.",
    "vlbert.encoder.": "bert.net.encoder.",
    "vlbert.mlm_head.predictions.transform.dense.": "classifier.transform.0.",
    "vlbert.mlm_head.predictions.transform.LayerNorm.": "classifier.transform.2.",
    "vlbert.obj_feat_downsample.": "attention.project.",
    "vlbert.obj_feat_batchnorm.": "attention.activation.",
    "vlbert.lan_img_conv1.": "attention.fuse.0.",
    "vlbert.lan_img_conv2.": "attention.fuse.1.",
    "vlbert.lan_img_conv3.weight": "attention.score.weight",
    "simple_spatial_model.linear1.": "spatial.subject.",
    "simple_spatial_model.linear2.": "spatial.object.",
    "simple_spatial_model.linear4.": "spatial.hidden.",
    "simple_spatial_model.linear5.": "spatial.out.",
    "spa_fusion_linear.": "classifier.fuse.0.",
    "spa_linear.": "classifier.fuse.3.",
    "final_mlp.0.dense.": "classifier.transform.0.",
    "final_mlp.0.LayerNorm.": "classifier.transform.2.",
    "final_mlp.2.": "classifier.out.",
}
# An alias of res5, layers that are never called, a bias that cancels, and the pretext tasks' heads.
UNUSED = (
    *("image_feature_extractor.head.0.", "simple_spatial_model.batchnorm", "vlbert.lan_img_conv3.bias"),
    *("vlbert.mlm_head.predictions.decoder.", "vlbert.mlm_head.predictions.bias", "vlbert.mvrc_head."),
    *("object_mask_word_embedding.", "object_mask_visual_embedding.", "aux_text_visual_embedding."),
)


def convert_released_checkpoint(content: object, alpha: float | None, **options: Any) -> RVLBertModule:
    """Return the head that a released file holds. VL-BERT's file gives one without predicates."""
    entries = content.get("state_dict", content) if isinstance(content, dict) else {}
    released = {str(key).removeprefix("module."): x for key, x in entries.items() if isinstance(x, Tensor)}
    class_count = len(released.get("final_mlp.2.bias", ()))
    if "vlbert.lan_img_conv4.weight" in released or class_count == SPATIALSENSE_PREDICATE_COUNT:
        raise InputError(
            "this is the authors' SpatialSense checkpoint. It depends on a bug in their code (the lengths "
            "of the predicate's and the object's names are swapped) that vrdzoo does not reproduce. "
            "Import VL-BERT's file and train with experiment=rvl_bert_spatialsense"
        )
    is_trained = "final_mlp.2.weight" in released
    fusion_weight = released.get("spa_fusion_linear.weight")
    fuses_by_adding = fusion_weight is not None and fusion_weight.shape[0] == fusion_weight.shape[-1]
    if fuses_by_adding and alpha is None:
        raise InputError(
            "it adds the spatial feature with a weight that it does not record. Give it as alpha="
        )
    head = RVLBertModule(
        Vocabulary((), VRD if is_trained else ()),  # the files contain no names
        mask_attention="vlbert.obj_feat_downsample.weight" in released,
        spatial=fusion_weight is not None,
        **({"fusion": "add", "alpha": alpha} if fuses_by_adding else {}),
        **RELEASED | options,
    )
    resnet = build_caffe_resnet101()
    expected = head.network.state_dict() | resnet.state_dict(prefix=RESNET)
    # The released segment table has three rows. The last is the segment embedding of the regions.
    del expected["visual_embeddings.segment"]
    expected[SEGMENTS] = torch.empty(3, head.network.bert.width)
    if not is_trained:
        del expected["classifier.out.weight"], expected["classifier.out.bias"]
    weights = _rename_weights(released, expected)
    weights["visual_embeddings.segment"] = weights[SEGMENTS][2]
    weights[SEGMENTS] = weights[SEGMENTS][:2]

    resnet_keys = [key for key in weights if key.startswith(RESNET)]
    resnet.load_state_dict({key.removeprefix(RESNET): weights.pop(key) for key in resnet_keys})
    backbone_weights = fold_batch_norms(resnet).state_dict(prefix="model.backbone.net.")
    network_weights = {f"model.network.{key}": weight for key, weight in weights.items()}
    head.load_state_dict(network_weights | backbone_weights, strict=False)
    return head.eval()


def _rename_weights(released: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the released weights with the keys, shapes and dtypes of `expected`, or list every mismatch."""
    # Files written by old releases of torch have no batch counters.
    weights = {key: weight for key, weight in expected.items() if key.endswith("num_batches_tracked")}
    unexpected_keys, wrong_shapes = [], []
    for released_key, weight in released.items():
        if released_key.startswith(UNUSED):
            continue
        prefix = next((prefix for prefix in PREFIXES if released_key.startswith(prefix)), None)
        key = prefix and PREFIXES[prefix] + released_key.removeprefix(prefix)
        if key is None or key not in expected:
            unexpected_keys.append(released_key)
        elif weight.squeeze().shape != expected[key].squeeze().shape:  # 1 x 1 convolutions become linear
            wrong_shapes.append(f"{released_key} {list(weight.shape)}")
            weights[key] = weight
        else:
            weights[key] = weight.reshape(expected[key].shape).to(expected[key].dtype)
    missing_keys = [_find_released_key(key) for key in expected if key not in weights]
    mismatches = {"missing": missing_keys, "unexpected": unexpected_keys, "of the wrong shape": wrong_shapes}
    if descriptions := [
        f"{kind}: {format_truncated_list(keys, 5)}" for kind, keys in mismatches.items() if keys
    ]:
        raise InputError(
            "it is neither vl-bert-base-e2e.model nor an RVL-BERT checkpoint for VRD. "
            f"Keys {'; '.join(descriptions)}"
        )
    return weights


def _find_released_key(key: str) -> str:
    released_prefixes = {prefix: released for released, prefix in PREFIXES.items() if key.startswith(prefix)}
    longest_prefix = max(released_prefixes, key=len)
    return released_prefixes[longest_prefix] + key.removeprefix(longest_prefix)
