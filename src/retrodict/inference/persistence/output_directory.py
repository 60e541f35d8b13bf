"""The checkpoint in a run's output directory, which belongs to one problem and one seed."""

import secrets
from os import PathLike

from retrodict.errors import InputError
from retrodict.evaluation.probing.probes import ProbeContext, Probes
from retrodict.numerics.arrays import Floats
from retrodict.probability.problem import Problem
from retrodict.results.names import RESULT_FILES
from retrodict.storage.checkpoint import FILE_NAME, CheckpointStore, compute_digest
from retrodict.storage.files import create_directory, remove_partial_files, validate_path


def open_checkpoint(out: str | PathLike[str] | None) -> CheckpointStore:
    """Return the checkpoint in the directory `out`, or one that stores nothing if `out` is None."""
    if out is None:
        return CheckpointStore()
    output_directory = validate_path(out, "out")
    create_directory(output_directory)
    if not (output_directory / FILE_NAME).exists():
        for name in RESULT_FILES:
            if (output_directory / name).exists():
                raise InputError(
                    f"{output_directory} already holds {name}, but no checkpoint of a run to "
                    "continue. Choose another folder, or delete the file."
                )
    checkpoint = CheckpointStore(output_directory)
    remove_partial_files(output_directory)
    return checkpoint


def claim_checkpoint(checkpoint: CheckpointStore, problem: Problem, seed: int | None) -> int:
    """Bind `checkpoint` to `problem` and `seed`, and return the run's seed.

    Raises `InputError` if it holds a run with another prior, data, noise or seed.
    """
    kind, arrays = problem.likelihood.get_fingerprint()
    priors = [
        compute_digest(f"{name} {p.kind} {p.shape}", *p.arguments.values())
        for name, p in problem.prior.items()
    ]
    fingerprints = {
        "prior": compute_digest(b"".join(priors).hex()).hex(),
        "data": compute_digest("", problem.schema.data).hex(),
        "noise": compute_digest(kind, *arrays).hex(),
        "seed": secrets.randbits(32) if seed is None else seed,
    }
    stored = checkpoint.claim_run(fingerprints)
    for name, fingerprint in fingerprints.items():
        if stored[name] != fingerprint and not (name == "seed" and seed is None):
            raise InputError(
                f"{checkpoint.directory} holds a run with different {name}. Choose another "
                "folder, or delete it."
            )
    checkpoint.namespace = "".join(prior.checkpoint_namespace for prior in problem.prior.values())
    return int(stored["seed"])


def create_probes(checkpoint: CheckpointStore, problem: Problem) -> Probes | None:
    """Return the probes that detect a changed model, or None if `checkpoint` has no directory."""
    if checkpoint.directory is None:
        return None
    model, likelihood, prior = problem.forward_model, problem.likelihood, problem.joint

    def compute_misfit(outputs: Floats) -> float:
        """Return the misfit of one solve's flat `outputs`."""
        return float(likelihood.compute_misfit(outputs))

    context = ProbeContext(
        prior.layout, likelihood.data, likelihood.scales, prior.invert_transform, compute_misfit
    )
    source = model.hash_functions()
    if (no_data := model.no_data) not in ("auto", ()):
        source += repr(no_data)
    return Probes(checkpoint, context, source)
