"""`tilestep train`: refines the shipped prior on the records of a store."""

from contextlib import closing
from pathlib import Path

import msgspec

from tilestep.plugin import files
from tilestep.plugin.devices import backend_for
from tilestep.plugin.options import Options
from tilestep.plugin.records import existing_store
from tilestep.schedules.errors import InputError
from tilestep.search.prior.prior import shipped_prior
from tilestep.search.prior.training import recorded_groups, train


def train_prior(options: Options, output: Path | None) -> None:
    path = output or options.trained_prior_path
    with closing(existing_store(options)) as store:
        # It starts from the shipped prior, so the store's own may be replaced.
        inputs = [file for file in options.files if file != options.trained_prior_path]
        files.check_output(path, suffixes=(), inputs=inputs)
        groups = recorded_groups(store, backend_for(options))
    if not groups:
        raise InputError(
            f"{options.store_path}: no layer has enough trials to learn from; tune first"
        )
    training = train(shipped_prior(), groups)
    print(f"learned from {sum(len(g.times) for g in groups)} trials of {len(groups)} layers")
    if training.before is not None and training.after is not None:
        print(
            "on layers held out, its first choice has "
            f"{training.after:.3f} of the best speed; the shipped prior's has {training.before:.3f}"
        )
    files.write_atomically(path, msgspec.json.encode(training.prior.trained))
    print(f"wrote {path}; " + ("name it with --prior" if output else "this store now uses it"))
