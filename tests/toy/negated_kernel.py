"""The toy algorithm's kernel. Its result is right only if both negations are its own."""

from dataclasses import dataclass

import numpy as np

from tilestep.passes.mlir.kernels.builder import loop, op
from tilestep.passes.mlir.kernels.transformed import TransformedEmitter
from tilestep.schedules.conv.plan import Plan


@dataclass(frozen=True)
class NegatedPixels:
    plan: Plan
    buffers: object

    def transform(self, t, result):
        lanes, image = self.plan.lanes, self.buffers.image
        for c in loop(0, self.plan.problem.channels, lanes):
            value = image.at(w=t, c=c).load("c", lanes, lanes)
            result.at(c=c).store(op("arith.negf", value.type, value), "c", lanes)

    def finish(self, t, k, count, products):
        lanes, output, epilogue = self.plan.lanes, self.buffers.output, self.buffers.epilogue
        for offset in loop(0, count, lanes):
            total, place = products.at(k=offset).load("k", lanes, lanes), {"w": t, "k": k + offset}
            output.at(place).store(epilogue.at(place).apply(total, "k", lanes), "k", lanes)

    def footprint(self, view, is_input, t):
        return view.at(w=t), view.stride("w")


class NegatedEmitter(TransformedEmitter):
    def transforms(self, buffers):
        return NegatedPixels(self.plan, buffers)

    def prepack(self, weights):
        return self.transformed_weights(weights, np.array([[-1.0]]))
