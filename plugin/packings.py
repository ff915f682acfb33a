"""Named shapes share one packing of a product's weights, so only the largest of them is tuned."""

from tilestep.passes.mlir.network import Site, Tunable
from tilestep.schedules.conv.problem import Problem, Task


def is_following(site: Site) -> bool:
    """Stepped layers never are, as all their schedules pack alike."""
    problem = site.task.problem
    if site.decided or problem.kind != Problem.kind:
        return False
    others = (each for each in site.copies if each.function != site.function)
    is_smaller = any(each.twin and each.task.problem.flops > problem.flops for each in others)
    return is_smaller and problem.is_matrix_product and problem.constant_weights


def sequences_to_tune(network: Tunable) -> list[list[tuple[Task, int]]]:
    tuned = {site.task for site in network.sites if not is_following(site)}
    sequences = ([pair for pair in own if pair[0] in tuned] for own in network.sequences)
    return list(filter(None, sequences))
