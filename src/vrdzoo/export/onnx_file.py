"""model.onnx: a graph for one image, and the metadata that describes its inputs."""

import base64
import logging
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec import Struct, field
from torch import Tensor, nn

from vrdzoo.backbones.preprocessing import Preprocessing
from vrdzoo.errors import InputError
from vrdzoo.structures.scene import TaskName, TrainingRecord

FORMAT_VERSION = 1
METADATA_KEY = "vrdzoo"
TRAINING_RECORD_KEY = "vrdzoo_seen"  # what the head was trained on, as MessagePack in base64
CHECKSUM_KEY = "vrdzoo_checksum"  # the last entry of the file: the length and the CRC-32 of all before it
OPSET = 18
MAX_BYTES = 2**31 - 2**24  # of a protobuf message, minus space for the graph


class Decoding(Struct):
    """What a task needs to turn the `logits` output into scores, with any `balance`."""

    settings: dict[str, Any]
    trained: dict[str, int]  # each predicate's training relations
    columns: list[str]  # the predicates of `logits`: the exported ones, then any others in their softmax
    penalty: list[float]  # of each, at balance=1


class Metadata(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    head: str
    task: TaskName
    labels: list[str]
    predicates: list[str]
    preprocessing: Preprocessing | None  # None: the head has no pixels
    max_pairs: int = field(name="pairs_at_once")  # per run, so that it needs 1 to 2 GB
    max_objects: int = field(name="most_objects")
    decoding: Decoding


def import_onnx_package(name: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or the runtime sends usage data to Microsoft
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(f"ONNX needs more packages ({error}). Run: pip install 'vrdzoo[onnx]'") from None


def serialize_graph(
    graph: nn.Module,
    example_inputs: dict[str, Tensor],
    axes: dict[str, dict[int, str]],
    metadata: Metadata,
    training_record: TrainingRecord | None,
) -> bytes:
    """`axes` names each input's dynamic axes. The graph returns `scores` and `logits`."""
    passes = import_onnx_package("onnxscript").ir.passes.common
    shapes = {name: axes.get(name) for name in example_inputs}
    try:
        with _suppress_exporter_messages(), torch.no_grad():
            program: Any = torch.onnx.export(
                graph,
                kwargs=example_inputs,
                dynamic_shapes=shapes,
                output_names=["scores", "logits"],
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"torch cannot translate it ({_summarize_error(error.__cause__ or error)})"
        ) from error
    passes.ClearMetadataAndDocStringPass()(program.model)  # its stack traces hold this machine's paths
    program.model.metadata_props[METADATA_KEY] = msgspec.json.encode(metadata).decode()
    if training_record is not None:
        packed = msgspec.msgpack.encode(training_record, order="deterministic")
        program.model.metadata_props[TRAINING_RECORD_KEY] = base64.b64encode(packed).decode()
    content = program.model_proto.SerializeToString()
    # Concatenated protobuf messages are one message.
    checksum = {"key": CHECKSUM_KEY, "value": f"{len(content)} {zlib.crc32(content)}"}
    return content + import_onnx_package("onnx").ModelProto(metadata_props=[checksum]).SerializeToString()


def validate_checksum(path: Path, entry: str | None) -> None:
    """A file that another tool has rewritten has another length, and is not checked."""
    if entry and (match := re.fullmatch(r"(\d+) (\d+)", entry)):
        content, length = memoryview(path.read_bytes()), int(match[1])
        entry_size = len(CHECKSUM_KEY) + len(entry) + 6  # with the protobuf tags and lengths
        if len(content) == length + entry_size and zlib.crc32(content[:length]) != int(match[2]):
            raise InputError(f"{path} is damaged: its CRC-32 has changed. Export or copy it again.")


def read_training_record(session: Any) -> TrainingRecord | None:
    text = session.get_modelmeta().custom_metadata_map.get(TRAINING_RECORD_KEY)
    return msgspec.msgpack.decode(base64.b64decode(text), type=TrainingRecord) if text else None


def open_session(path: Path) -> tuple[Any, Metadata]:
    """On the CPU, with as many threads as torch has."""
    runtime = import_onnx_package("onnxruntime")
    if not path.is_file():
        raise InputError(f"{path}: no such ONNX file. Correct the path.")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_cpu_mem_arena = False  # it doubles the peak memory for many objects, and never frees it
    options.log_severity_level = 4  # its errors are raised as well
    try:
        session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # the runtime's errors share no base class
        raise InputError(
            f"ONNX Runtime cannot open {path} ({_summarize_error(error)}). Export or copy it again."
        ) from None
    entries = session.get_modelmeta().custom_metadata_map
    validate_checksum(path, entries.get(CHECKSUM_KEY))
    if not (text := entries.get(METADATA_KEY)):
        raise InputError(f"{path} has no vrdzoo metadata. Name a file that `vrdzoo export` wrote.")
    try:
        if (version := msgspec.json.decode(text, type=_FormatVersion).format_version) > FORMAT_VERSION:
            raise InputError(f"{path} has the newer format {version}. Upgrade vrdzoo.")
        return session, msgspec.json.decode(text, type=Metadata)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} has damaged metadata: {error}. Export it again.") from None


def run_session(session: Any, inputs: dict[str, Tensor]) -> Tensor:
    try:
        return torch.from_numpy(session.run(["logits"], {name: x.numpy() for name, x in inputs.items()})[0])
    except Exception as error:
        raise InputError(f"ONNX Runtime failed ({_summarize_error(error)})") from error


class _FormatVersion(Struct):
    format_version: int


def _summarize_error(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


@contextmanager
def _suppress_exporter_messages() -> Iterator[None]:
    """The exporter warns about its own internals. Comparing the scores afterwards is the real check."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
