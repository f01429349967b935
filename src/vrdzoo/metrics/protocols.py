"""Recall protocols: the rules by which triplets are selected, matched and averaged (docs/protocols.md)."""

from collections.abc import Sequence
from typing import Any, Literal, cast

from msgspec import Struct

from vrdzoo.errors import InputError, validate_settings


class Protocol(Struct, frozen=True, forbid_unknown_fields=True):
    """The rules of a recall metric. Build one to evaluate under a combination that has no standard name.

    Args:
        name: The prefix of the metric names. A custom protocol cannot reuse a standard protocol's name.
        candidates: The pairs that are ranked. "annotated": one candidate per ground-truth relation. "all":
            every ordered pair of ground-truth objects. "relabelled": every pair of ground-truth boxes, with
            predicted labels. "detected": every pair of detected objects.
        overlap: When a triplet with the correct labels matches a ground-truth relation. "both": the subject
            and object boxes each have an IoU of at least 0.5. "union": the box that encloses them does.
            "index": they are the same two objects.
        matching: "greedy": in rank order, each triplet matches at most one ground-truth relation. "any": a
            relation is recalled if any triplet matches it.
        average: "pooled": total hits divided by total relations. "per_image": the mean of per-image recalls.
        cut: Whether the ranking is truncated at K. If False, every pair's best predicate counts.

    Example:
        >>> from vrdzoo import Protocol, RecallAtK
        >>> protocol = Protocol("greedy_predcls", candidates="all", matching="greedy", average="per_image")
        >>> metric = RecallAtK(protocol, top=50)
    """

    name: str
    candidates: Literal["annotated", "all", "relabelled", "detected"] = "all"
    overlap: Literal["both", "union", "index"] = "both"
    matching: Literal["greedy", "any"] = "greedy"
    average: Literal["pooled", "per_image"] = "pooled"
    cut: bool = True

    @property
    def relabels(self) -> bool:
        """Whether the objects are the ground-truth boxes with predicted labels."""
        return self.candidates == "relabelled"

    @property
    def needs_detections(self) -> bool:
        """Whether the objects' labels, and possibly their boxes, are predicted instead of annotated."""
        return self.candidates in ("relabelled", "detected")


PREDICATE = "predicate"  # the only protocol with a mean average precision
SGCLS = "sgcls"
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol(PREDICATE, "annotated"),
        Protocol("predcls", "all", matching="any", average="per_image"),
        Protocol("phrase", "detected", overlap="union"),
        Protocol("relationship", "detected"),
        Protocol(SGCLS, "relabelled", matching="any", average="per_image"),
        Protocol("sgdet", "detected", matching="any", average="per_image"),
        Protocol("indexed", "all", overlap="index", matching="any"),
        Protocol("top1", "all", overlap="index", matching="any", cut=False),
    )
}
ACCURACY = "accuracy"  # the protocol of binary classification; it has no options, and so no Protocol
ProtocolLike = str | dict[str, Any] | Protocol  # a standard name, the fields of a Protocol, or a Protocol


def resolve_protocol(protocol: ProtocolLike) -> Protocol:
    """Look up a standard protocol by name, or validate a custom one."""
    if isinstance(protocol, str):
        if protocol.lower() not in PROTOCOLS:
            standard_names = ", ".join([*PROTOCOLS, ACCURACY])
            raise InputError(f"Unknown protocol {protocol!r}. Choose from {standard_names}.")
        return PROTOCOLS[protocol.lower()]
    if not isinstance(protocol, Protocol):
        protocol = validate_settings(protocol, Protocol, "a protocol")
    redefines_standard = protocol.name in PROTOCOLS and PROTOCOLS[protocol.name] != protocol
    if redefines_standard or protocol.name == ACCURACY:
        raise InputError(
            f"{protocol.name!r} is the name of a standard protocol. Give the custom protocol another name."
        )
    return protocol


def list_protocols(protocols: ProtocolLike | Sequence[ProtocolLike] | None) -> list[ProtocolLike]:
    """Normalise a list or tuple of protocols, a single protocol, or None to a list."""
    if protocols is None:
        return []
    if isinstance(protocols, list | tuple):
        return list(protocols)
    return [cast(ProtocolLike, protocols)]
