"""`init=`: a new head that copies what fits from a checkpoint, matching predicates and labels by name."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from vrdzoo.errors import format_truncated_list, validate_settings
from vrdzoo.files import AnyPath
from vrdzoo.storage.checkpoint import Checkpoint, read_checkpoint
from vrdzoo.structures.scene import Vocabulary, build_index
from vrdzoo.tasks.factory import build_task
from vrdzoo.training.module import RelationModule
from vrdzoo.training.weights import StateDict, get_full_state_dict, upgrade_state_dict

log = logging.getLogger(__name__)

BACKGROUND_NAME = ""  # no predicate has this name


class NameLayout(NamedTuple):
    """The names along a tensor's axis, in the new head and in the checkpoint."""

    new_names: list[str]
    stored_names: list[str]


class NameAxis(NamedTuple):
    axis: int
    block_size: int  # consecutive entries per name


def read_initial_checkpoint(head_class: type[RelationModule], path: AnyPath | None) -> Checkpoint | None:
    if path is None:
        return None
    checkpoint = read_checkpoint(path)
    head_class.validate_checkpoint_head(checkpoint, f"init={path}")
    return checkpoint


def resolve_settings(
    head_class: type[RelationModule], overrides: dict[str, Any], checkpoint: Checkpoint | None
) -> dict[str, Any]:
    """Return the `overrides`, over the settings that the checkpoint's weights need, over the defaults."""
    inherited = head_class.get_inherited_settings(checkpoint) if checkpoint else {}
    return msgspec.to_builtins(
        validate_settings(inherited | overrides, head_class.Settings, f"model={head_class.name}")
    )


def build_head[Head: RelationModule](
    head_class: type[Head], vocabulary: Vocabulary, checkpoint: Checkpoint | None, **options: Any
) -> Head:
    """Return a new head, with every weight of `checkpoint` that fits it."""
    if checkpoint is None:
        return head_class(vocabulary, **options)

    def build(head_vocabulary: Vocabulary) -> Head:
        return head_class(head_vocabulary, revisions=checkpoint.revisions, **options)

    head = build(vocabulary)
    new_state = get_full_state_dict(head)
    stored_state = upgrade_state_dict(head, checkpoint.state_dict, checkpoint.format_version)
    stored_state = {key: value for key, value in stored_state.items() if head.should_inherit_weight(key)}
    weights = {key: x for key, x in stored_state.items() if key in new_state and isinstance(x, Tensor)}
    for field, layouts in _list_layouts(head, checkpoint).items():
        if layouts[0].new_names and any(layout.new_names != layout.stored_names for layout in layouts):
            for key, name_axis in _find_name_axes(field, vocabulary, new_state, build).items():
                stored = weights.pop(key, None)
                if stored is not None and name_axis:
                    weights |= _copy_entries_by_name(key, stored, new_state[key], name_axis, layouts)
    weights = {key: weight for key, weight in weights.items() if weight.shape == new_state[key].shape}
    head.load_state_dict(weights, strict=False)
    unused_modules = sorted({key.rsplit(".", 1)[0] for key in stored_state.keys() - weights.keys()})
    if unused_modules:
        log.warning(
            "Parts of init= that do not fit this model are not used: %s",
            format_truncated_list(unused_modules),
        )
    head.training_record = checkpoint.training_record if weights else None
    head.on_warm_start(checkpoint, unused_modules)
    return head


def _list_layouts(head: RelationModule, checkpoint: Checkpoint) -> dict[str, list[NameLayout]]:
    """Return the possible layouts of an axis over each field of the vocabulary, the plain one first."""
    layouts = {}
    for field, description in (("predicates", "predicates"), ("objects", "labels")):
        new_names = list(getattr(head.vocabulary, field))
        stored_names = list(getattr(checkpoint.vocabulary, field))
        layouts[field] = [NameLayout(new_names, stored_names)]
        known_count = len(set(new_names) & set(stored_names))
        log.info(
            "init= knows %d of the %d %s; any others start fresh", known_count, len(new_names), description
        )
    new_names, stored_names = layouts["predicates"][0]
    had_background = build_task(checkpoint.vocabulary, checkpoint.settings).has_background
    layouts["predicates"].append(
        NameLayout(
            [BACKGROUND_NAME] * head.background + new_names, [BACKGROUND_NAME] * had_background + stored_names
        )
    )
    return layouts


def _find_name_axes(
    field: str, vocabulary: Vocabulary, state: StateDict, build: Callable[[Vocabulary], RelationModule]
) -> dict[str, NameAxis | None]:
    """Return the axis of each tensor that runs over the names; None if several do.

    A head with one more name reveals them, so that no head or plugin has to list its own.
    """
    names = getattr(vocabulary, field)
    with torch.random.fork_rng([]):
        extended_state = get_full_state_dict(build(replace(vocabulary, **{field: (*names, names[0])})))
    name_axes = {}
    for key, tensor in state.items():
        sizes = zip(getattr(tensor, "shape", ()), getattr(extended_state.get(key), "shape", ()), strict=False)
        if grown_axes := [NameAxis(axis, new - old) for axis, (old, new) in enumerate(sizes) if new != old]:
            name_axes[key] = grown_axes[0] if len(grown_axes) == 1 else None
    return name_axes


def _copy_entries_by_name(
    key: str, stored: Tensor, new: Tensor, name_axis: NameAxis, layouts: list[NameLayout]
) -> dict[str, Tensor]:
    """Return `new` under `key`, with the stored entries of the shared names; or nothing if no layout fits."""
    if stored.ndim != new.ndim:
        return {}
    axis, block_size = name_axis
    new_rows = new.movedim(axis, 0).clone()
    stored_rows = stored.movedim(axis, 0)
    for new_names, stored_names in reversed(layouts):
        expected_shape = (block_size * len(stored_names), *new_rows.shape[1:])
        if len(new_rows) == block_size * len(new_names) and stored_rows.shape == expected_shape:
            stored_indices = build_index(stored_names)
            for index, name in enumerate(new_names):
                if name in stored_indices:
                    block = stored_rows.narrow(0, block_size * stored_indices[name], block_size)
                    new_rows.narrow(0, block_size * index, block_size).copy_(block)
            return {key: new_rows.movedim(0, axis)}
    return {}
