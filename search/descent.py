"""A search decides each stage in a transaction of its own, inside that of the stage before.

These stay open from trial to trial. Each is a savepoint: a change of mind rolls back only the
stages from the change on.
"""

from tilestep.schedules.guide import NextDecision
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.transaction import Transaction


def decide_stage(step: Transaction, candidate: Candidate, stage: int) -> Transaction:
    """The open transaction that decides the stage as the candidate does. Earlier ones are open."""
    nested, part = step.nested, candidate.parts[stage]
    if stage < len(nested):
        if nested[stage].own_decisions == part:
            return nested[stage]
        nested[stage].rollback()
    inner = step.transaction()
    inner.apply(NextDecision(candidate.family.stages[stage].name, part))
    return inner


def follow(step: Transaction, candidate: Candidate, stages: int | None = None) -> Transaction:
    """Decide all stages, or the first few, as the candidate does."""
    inner = step
    for stage in range(len(candidate.parts) if stages is None else stages):
        inner = decide_stage(step, candidate, stage)
    return inner


def reopen(step: Transaction, candidate: Candidate, stage: int) -> Transaction:
    """A transaction for this stage with nothing in it, after the candidate's earlier decisions."""
    before = follow(step, candidate, stage)
    for decided in before.nested[:1]:
        decided.rollback()
    return before.transaction()


def commit_all(step: Transaction) -> None:
    for transaction in [*reversed(step.nested), step]:
        transaction.commit()
