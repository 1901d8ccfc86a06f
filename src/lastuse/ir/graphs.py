"""Strongly connected components, used for mutually recursive functions and for cycles of objects."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def components(nodes: Iterable[Node], successors: Callable[[Node], Iterable[Node]]) -> Iterator[list[Node]]:
    """Yield each strongly connected component after all those that it leads to.

    This is Tarjan's algorithm, without recursion.
    """
    low: dict[Node, int] = {}
    finished: set[Node] = set()
    open_nodes: list[Node] = []
    path: list[tuple[Node, int, Iterator[Node]]] = []

    def enter(node: Node) -> None:
        low[node] = len(open_nodes)
        path.append((node, len(open_nodes), iter(successors(node))))
        open_nodes.append(node)

    for root in nodes:
        if root not in low:
            enter(root)
        while path:
            node, height, edges = path[-1]
            for other in edges:
                if other not in low:
                    enter(other)
                    break
                if other not in finished:
                    low[node] = min(low[node], low[other])
            else:
                path.pop()
                if low[node] < height:
                    low[path[-1][0]] = min(low[path[-1][0]], low[node])
                else:
                    finished.update(open_nodes[height:])
                    yield open_nodes[height:]
                    del open_nodes[height:]
