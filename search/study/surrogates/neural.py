"""Learned models of an inner loop, as a sequence and as a graph. They need the extra `learned`."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import nn

from tilestep.schedules.backend import InnerLoop
from tilestep.schedules.elements import Array
from tilestep.schedules.protocols import Candidate
from tilestep.search.study.surrogates.instructions import CodeModel, Evidence, kind_of

_WIDTH, _MNEMONICS, _KINDS, _LONGEST = 24, 128, 8, 96
_HOPS, _STEPS = 3, 300
_BATCH, _RATE, _TUNING_RATE = 96, 0.01, 0.002
_REGISTER = re.compile(r"%[xyz](mm\d+)|%[er]?([a-z]{2}|\d+)|\b[vqsd](\d+)\b|\b[xw](\d+)\b")


class NeuralModel(CodeModel):
    """The first prediction trains it. Later samples fine-tune it, as for a new machine."""

    def __init__(
        self, evidence: Callable[[Candidate], Evidence], *, sees_misses: bool, as_graph: bool
    ) -> None:
        super().__init__(evidence, sees_misses=sees_misses)
        self._as_graph = as_graph
        self._layers: Any = None

    def _fit(self, loops: list[InnerLoop], sides: Array, slowdowns: Array, fresh: int) -> None:
        is_first = self._layers is None
        if is_first:
            torch.manual_seed(0)
            self._layers = _new_layers(sides.shape[1], self._as_graph)
        optimiser = torch.optim.AdamW(
            self._layers.parameters(), _RATE if is_first else _TUNING_RATE
        )
        steps = _STEPS if is_first else _STEPS // 8
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        rng = np.random.default_rng(0)
        for _ in range(steps):
            chosen = rng.integers(len(loops) - fresh, len(loops), _BATCH)
            predicted = self._forward([loops[i] for i in chosen], sides[chosen])
            optimiser.zero_grad()
            target = torch.tensor(slowdowns[chosen], dtype=torch.float32)
            nn.functional.smooth_l1_loss(predicted, target, beta=0.05).backward()
            optimiser.step()
            decay.step()

    def _slowdowns(self, loops: list[InnerLoop], sides: Array) -> Array:
        with torch.no_grad():
            return np.asarray(self._forward(loops, sides).numpy(), float)

    def _forward(self, loops: list[InnerLoop], sides: Array) -> Any:
        layers, distinct = self._layers, {loop: i for i, loop in enumerate(dict.fromkeys(loops))}
        mnemonics, kinds, reads = map(torch.stack, zip(*map(_encoded, distinct), strict=True))
        states = layers["mnemonic"](mnemonics) + layers["kind"](kinds)
        if self._as_graph:
            for hop in layers["hops"]:
                messages = [states, reads @ states, reads.transpose(1, 2) @ states / 4]
                states = states + torch.relu(hop(torch.cat(messages, -1)))
        else:
            states, _ = layers["sequence"](states)
        is_real = (mnemonics > 0).unsqueeze(-1)
        embeddings = (states * is_real).sum(1) / is_real.sum(1)
        sizes = [[len(loop.instructions) / loop.operations, 1 / loop.operations] for loop in loops]
        numbers = torch.tensor(np.log1p(np.hstack([sizes, 10 * sides])), dtype=torch.float32)
        joined = torch.cat([embeddings[[distinct[loop] for loop in loops]], numbers], 1)
        return layers["head"](joined).squeeze(1)


def _new_layers(sides: int, as_graph: bool) -> Any:
    head = nn.Sequential(nn.Linear(_WIDTH + 2 + sides, _WIDTH), nn.ELU(), nn.Linear(_WIDTH, 1))
    layers = {"mnemonic": nn.Embedding(_MNEMONICS, _WIDTH), "kind": nn.Embedding(_KINDS, _WIDTH)}
    for table in layers.values():
        nn.init.normal_(table.weight, std=0.1)
    if as_graph:
        body = {"hops": nn.ModuleList(nn.Linear(3 * _WIDTH, _WIDTH) for _ in range(_HOPS))}
    else:
        body = {"sequence": nn.LSTM(_WIDTH, _WIDTH, batch_first=True)}
    return nn.ModuleDict(layers | body | {"head": head})


@lru_cache(maxsize=4096)
def _encoded(loop: InnerLoop) -> tuple[Any, Any, Any]:
    """Of its first instructions: mnemonics, kinds, and which reads the result of which."""
    instructions = loop.instructions[:_LONGEST]
    padding = [0] * (_LONGEST - len(instructions))
    mnemonics = [1 + crc32(text.split()[0].encode()) % (_MNEMONICS - 1) for text in instructions]
    reads = torch.zeros(_LONGEST, _LONGEST)
    writers: dict[object, int] = {}
    # The second trip finds what one trip hands to the next.
    for position, text in [*enumerate(instructions)] * 2:
        registers = _REGISTER.findall(text)
        # x86 names its result last, and Arm first.
        result = registers[-1:] if "%" in text else registers[:1]
        sources = registers if re.match("v?f|add|sub|inc", text) else {*registers} - {*result}
        for source in sources:
            if source in writers:
                reads[position, writers[source]] = 1
        if not re.match("cmp|test|prefetch|prfm|st", text) and not text.endswith(")"):
            writers |= dict.fromkeys(result, position)
    kinds = [*map(kind_of, instructions), *padding]
    return torch.tensor(mnemonics + padding), torch.tensor(kinds), reads
