"""The back end for sparse gradients, whose cost is in proportion to the rows that they hold."""

from functools import lru_cache

import numpy as np
import torch

from wolfling._compat.tensors import is_plain_memory
from wolfling.engine.bucket import Arguments
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.in_torch import foreach
from wolfling.engine.in_torch.eager import EagerBucket, Evaluation
from wolfling.engine.in_torch.scalars import Scalars
from wolfling.engine.program import Program
from wolfling.methods import phases
from wolfling.methods.base import Phase
from wolfling.ops import table
from wolfling.ops.graph import Node
from wolfling.ops.table import Leaf


class RowsBucket(EagerBucket):
    """Takes tensors whose step changes nothing where the gradient is zero."""

    @staticmethod
    def takes(entry: Entry, tensors: StepTensors) -> bool:
        grad, step = tensors.grads[entry.position], entry.step
        return (
            grad is not None
            and grad.layout == torch.sparse_coo
            and grad.sparse_dim() == 1
            and grad.dtype == step.dtype
            and is_plain_memory(entry.param)
            and not (step.codes or entry.steps_idle)
            and _ignores_zeros(step.programs[phases.update])
        )

    def run_one(
        self, entry: Entry, phase: Phase, tensors: StepTensors, arguments: Arguments
    ) -> dict:
        program, grad = entry.step.programs[phase], tensors.grads[entry.position]
        if (factor := factor_on_gradient(program)) is not None:  # Rows may repeat here.
            scalars = Scalars(phase, [entry], [], arguments)
            entry.param.add_(grad, alpha=float(scalars[program.nodes[factor]]))
            return {}
        state, grad = entry.local_state(tensors), grad.coalesce()
        index, names = grad.indices()[0], program.buffer_names - {"grad"} | {"weight"}
        rows = {name: state[name].index_select(0, index) for name in names} | {
            "grad": grad.values()
        }
        outputs = {}
        if (calls := foreach.calls_of(program)) is None:
            outputs = Evaluation(program, entry, state | rows, arguments).commit()
        else:
            with np.errstate(all="ignore"):
                scalars = Scalars(phase, [entry], [state], arguments)
                foreach.run(calls, scalars, {name: [part] for name, part in rows.items()})
                scalars.commit()
        for name in names & dict(program.assignments).keys():
            state[name].index_copy_(0, index, rows[name])
        return outputs


@lru_cache(maxsize=256)
def _ignores_zeros(program: Program) -> bool:
    """Follow a zero gradient through the program, to see if it leaves every field as it was."""
    known: dict[Node, str | None] = {}  # The name of what each value equals. The gradient is 0.
    for node in program.nodes:
        operands = [known.get(arg) for arg in node.args]
        if node.op is Leaf.STORED:
            known[node] = node.data
        elif node.op in (table.DIV, table.NEG) and operands[0] == "grad":
            known[node] = "grad"
        elif node.op in (table.MUL, table.ADD) and "grad" in operands:
            operands.remove("grad")
            known[node] = "grad" if node.op is table.MUL else operands[0]
    fields = (pair for pair in dict(program.assignments).items() if pair[1].is_field)
    return program.is_separable and all(known.get(node) == name for name, node in fields)


@lru_cache(maxsize=256)
def factor_on_gradient(program: Program) -> int | None:
    """If all that a program does is `weight += factor·grad`, return the factor's index."""
    calls = foreach.calls_of(program) or []
    if len(calls) != 1 or calls[0].name != "add_scaled" or set(program.slots) != {"weight", "grad"}:
        return None
    return calls[0].scalar if program.nodes[calls[0].fields[1]].data == "grad" else None
