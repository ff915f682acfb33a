"""The text under which a network's arrangements are stored.

This encoder is frozen: other text would orphan every arrangement. Names and the values of weights
are no part of it, so a retrained model keeps its arrangement.
"""

import hashlib
from collections.abc import Sequence

import msgspec

from tilestep.passes.graph.nodes import Node
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.sizes import is_open


def network_key(
    nodes: Sequence[Node], tasks: Sequence[Task | None], readers: Sequence[Sequence[int]]
) -> str:
    described = [
        {
            "problem": task and task.problem.key,
            "type": node.result.type,
            "shape": [None if is_open(size) else size for size in node.result.shape],
            "readers": read_by,
        }
        for node, task, read_by in zip(nodes, tasks, readers, strict=True)
    ]
    return hashlib.sha256(msgspec.json.encode(described)).hexdigest()[:32]
