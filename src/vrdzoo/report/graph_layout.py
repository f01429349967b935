"""Layout of a diagram as a graph, by Graphviz. Graphviz receives only sizes, never user-supplied text."""

from typing import Literal, NamedTuple

import networkx as nx  # type: ignore[import-untyped]
import numpy as np
from pygraphviz import AGraph  # type: ignore[import-untyped]

from vrdzoo.report.diagram import Diagram, Pair
from vrdzoo.report.layout import Layout, Route, evaluate_bezier

MARGIN = 12 + 12j
PAGE_WIDTH = 700
POINTS_PER_INCH = 72  # Graphviz takes node sizes in inches, and returns positions in points.
SEGMENT_T = np.linspace(0, 1, 16)  # the curve parameters at which each spline segment is sampled

# Graphviz's y axis points up, and a Layout's points down. It is not flipped, so "BT" is drawn top to bottom.
type RankDirection = Literal["LR", "BT"]


class _Edge(NamedTuple):
    """The arguments that identify an edge in pygraphviz."""

    tail: str
    head: str
    key: str


def compute_graph_layout(diagram: Diagram) -> Layout:
    """Lay triplets out left to right, or top to bottom if that is narrower and PAGE_WIDTH is exceeded."""
    horizontal = _run_dot(diagram, "LR")
    if horizontal.size.real <= PAGE_WIDTH:
        return horizontal
    vertical = _run_dot(diagram, "BT")
    return vertical if vertical.size.real < horizontal.size.real else horizontal


def _run_dot(diagram: Diagram, direction: RankDirection) -> Layout:
    """Lay out `diagram` with Graphviz's `dot` algorithm.

    Predicate labels are nodes too, so that edges avoid them. Each arrow therefore consists of two edges.
    """
    graph = _create_graph_with_nodes(diagram, direction)
    reversed_pairs = _find_cycle_closing_pairs(list(diagram.arrows))
    edges_by_pair = {
        pair: _add_arrow_edges(graph, pair, direction, is_reversed=pair in reversed_pairs)
        for pair in diagram.arrows
    }
    graph.layout("dot")

    x0, y0, x1, y1 = map(float, graph.graph_attr["bb"].split(","))  # the bounding box
    size = complex(x1 - x0, y1 - y0) + 2 * MARGIN
    origin = MARGIN - complex(x0, y0)

    def get_node_center(node: int | Pair) -> complex:
        return origin + _parse_points(graph.get_node(str(node)).attr["pos"])[0]

    def get_edge_path(edge: _Edge) -> np.ndarray:
        return _sample_spline(origin + _parse_points(graph.get_edge(*edge).attr["pos"]))

    routes = {}
    for pair, (first_edge, second_edge) in edges_by_pair.items():
        label_center = get_node_center(pair)
        first_half = get_edge_path(first_edge)
        second_half = get_edge_path(second_edge)
        if pair[0] == pair[1]:  # Both edges of a self-loop point at the predicate node.
            second_half = second_half[::-1]
        path = np.concatenate([first_half, [label_center], second_half])
        routes[pair] = Route(path[::-1] if pair in reversed_pairs else path, label_center)
    return Layout(size, {index: get_node_center(index) for index in diagram.objects}, routes)


def _create_graph_with_nodes(diagram: Diagram, direction: RankDirection) -> AGraph:
    """Return a graph with an empty box for each label, named by its object index or pair."""
    graph = AGraph(directed=True, strict=False, rankdir=direction, ranksep=0.4, nodesep=0.2)
    graph.node_attr.update(shape="box", fixedsize="true", label="")
    graph.edge_attr.update(dir="none")
    if not diagram.arrows:  # Arrange the unconnected nodes in a grid.
        graph.graph_attr.update(pack=8, packmode="array_i")
    for node, label in (*diagram.objects.items(), *diagram.arrows.items()):
        width = label.size.real / POINTS_PER_INCH
        height = label.size.imag / POINTS_PER_INCH
        graph.add_node(str(node), width=width, height=height)
    return graph


def _add_arrow_edges(
    graph: AGraph, pair: Pair, direction: RankDirection, is_reversed: bool
) -> tuple[_Edge, _Edge]:
    """Add and return the two edges that join the predicate node of `pair` to its object nodes."""
    start_node, end_node = map(str, pair[::-1] if is_reversed else pair)
    predicate_node = str(pair)
    is_self_loop = start_node == end_node
    first_edge = _Edge(start_node, predicate_node, "first")
    if is_self_loop:
        second_edge = _Edge(start_node, predicate_node, "second")
    else:
        second_edge = _Edge(predicate_node, end_node, "second")
    # A horizontal arrow enters the predicate node on its west side and leaves on its east side. Other arrows
    # attach at the center.
    is_horizontal = direction == "LR" and not is_self_loop
    graph.add_edge(*first_edge, headport="w" if is_horizontal else "c")
    graph.add_edge(*second_edge, tailport="e" if is_horizontal else "c")
    return first_edge, second_edge


def _find_cycle_closing_pairs(pairs: list[Pair]) -> set[Pair]:
    """Return the pairs that would close a directed cycle, which must be laid out from object to subject.

    Graphviz would break the cycle by reversing only one of an arrow's two edges, which misplaces its label.
    """
    acyclic_graph = nx.DiGraph()
    closing_pairs = set()
    for subject_index, object_index in pairs:
        acyclic_graph.add_nodes_from((subject_index, object_index))
        if nx.has_path(acyclic_graph, object_index, subject_index):
            closing_pairs.add((subject_index, object_index))
        else:
            acyclic_graph.add_edge(subject_index, object_index)
    return closing_pairs


def _parse_points(position_attribute: str) -> np.ndarray:
    """Parse a Graphviz `pos` attribute, "x,y x,y ...", into complex points."""
    coordinates = [point.split(",") for point in position_attribute.split()]
    return np.array([complex(float(x), float(y)) for x, y in coordinates])


def _sample_spline(control_points: np.ndarray) -> np.ndarray:
    """Return points along a chain of cubic Bezier segments, in which neighbours share an endpoint."""
    segments = np.lib.stride_tricks.sliding_window_view(control_points, 4)[::3]
    return evaluate_bezier(segments, SEGMENT_T).ravel()
