"""`vrdzoo export`"""

import json
from collections.abc import Sequence
from pathlib import Path

from vrdzoo.errors import InputError
from vrdzoo.export.graph import ExportGraph, validate_exportable
from vrdzoo.export.onnx_file import import_onnx_package
from vrdzoo.export.writer import write_onnx
from vrdzoo.files import AnyPath
from vrdzoo.inference.detectors.hub_detector import DETR
from vrdzoo.models.registry import load, resolve_checkpoint
from vrdzoo.storage.fingerprints import compute_fingerprint
from vrdzoo.storage.hub import Hub
from vrdzoo.storage.run_directory import RunDirectory
from vrdzoo.structures.scene import clean_label
from vrdzoo.structures.validation import parse_name_list
from vrdzoo.training.module import RelationModule


def export(
    checkpoint: AnyPath | None = None,
    output: AnyPath | None = None,
    *,
    labels: Sequence[str] | None = None,
    predicates: Sequence[str] | None = None,
    pixels: bool | None = None,
    cache: AnyPath | None = None,
) -> Path:
    """Write a checkpoint, or the ready model, as model.onnx, for these labels and predicates."""
    config = dict(locals())
    versions = {name: import_onnx_package(name).__version__ for name in ("onnxscript", "onnxruntime")}
    source = resolve_checkpoint(checkpoint)
    if source.suffix.lower() == ".onnx":
        raise InputError(f"{source} is exported already. Name the checkpoint that it came from.")
    with RunDirectory("export", output, config, {"checkpoint": compute_fingerprint(source, cache)}) as run:
        path = run.path / "model.onnx"
        if not run.finished:
            head = load(source, pixels=pixels, precision=32, cache=cache)
            assert isinstance(head, RelationModule)
            predictor = head.build_predictor(predicates)
            validate_exportable(head, source)
            exported_labels = (
                _list_default_labels(head) if labels is None else parse_name_list(labels, "labels")
            )
            graph = ExportGraph(predictor, exported_labels)
            run.start(model=head.name, onnx_versions=versions)
            print("Tracing the model, which can take a minute", flush=True)
            try:
                run.update(largest_difference=write_onnx(predictor, graph, path), finished=True)
            except InputError as error:
                hint = "Use the checkpoint itself, or train on another backbone"
                raise InputError(f"Cannot export {source}: {error}. {hint}.") from error
    print(
        f"The model is in {path}. Its scores were within {run.record['largest_difference']:.0e} of torch's."
    )
    return path


def _list_default_labels(head: RelationModule) -> list[str]:
    """Return the head's labels, and the default detector's if the head accepts new labels."""
    head_labels = list(head.vocabulary.objects)
    if head.word_table and not head.word_table.is_open_vocabulary:
        return head_labels
    try:
        config = json.loads(Hub().get_file(DETR, "config.json").read_bytes())
    except InputError as error:
        raise InputError(f"{error} Or give labels=[...], so that the detector's are not needed.") from error
    return list(dict.fromkeys([*head_labels, *map(clean_label, config["id2label"].values())]))
