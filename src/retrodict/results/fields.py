"""The result's groups for parameters that are fields, and for the informed directions."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from retrodict.numerics.arrays import Floats
from retrodict.numerics.randomised import Eigenpairs, estimate_row_norms
from retrodict.optimisation.gaussian import Gaussian
from retrodict.probability.fields import Field
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.kriging_map import KrigingMap
from retrodict.probability.problem import Problem
from retrodict.probability.sites import FieldDiscretisation, connect_lattice
from retrodict.results.datasets import DatasetSpec
from retrodict.results.kriged_fields import KRIGED_DRAWS, add_kriged_draws, compute_kriged_moments
from retrodict.storage.scratch import iter_scalar_chunks

if TYPE_CHECKING:
    import xarray as xr

FIELD_GROUP_PREFIX = "field_"
MAX_DIRECTIONS = 6
MIN_PRIOR_DRAWS, MAX_PRIOR_DRAWS, MAX_PRIOR_ELEMENTS = 100, 1000, 2**21
QUANTILE_LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]


def build_field_groups(
    problem: Problem, x: Floats, informed: Eigenpairs | None, moments: Gaussian | None
) -> dict[str, DatasetSpec]:
    """Return a group for each field, and one for the `informed` subspace, from the draws `x`.

    If a subspace was sampled, its Rao–Blackwellised `moments` replace those of the draws.
    """
    groups, layout = {}, problem.joint.layout
    if informed is not None and len(informed.values):
        groups["subspace"] = DatasetSpec(
            {"eigenvalues": ("direction", informed.values)}, has_index_coordinates=False
        )
    for name, sites in problem.sites.items():
        prior, draws = problem.joint.priors[name], x[..., layout.slices[name]]
        kriging = prior.argument_map if isinstance(prior.argument_map, KrigingMap) else None
        group = groups[FIELD_GROUP_PREFIX + name] = _describe_sites(
            kriging.sites if kriging else sites
        )
        group.attributes["log"], dataset = int(prior.logarithmic), group.variables
        if kriging:
            mean, sd = compute_kriged_moments(kriging, draws, prior.logarithmic)
            add_kriged_draws(group, kriging, draws)
        elif moments is None:
            blocks = (
                np.log(block) if prior.logarithmic else block for block in iter_scalar_chunks(draws)
            )
            mean, sd = np.hstack(
                [[a.mean(axis=(0, 1)), a.std(axis=(0, 1), ddof=1)] for a in blocks]
            )
        else:
            mean, sd = moments.mean[name].ravel(), moments.sd[name].ravel()
            dataset["subspace_variance"] = "value", moments.subspace_variance[name].ravel()
            dataset["complement_variance"] = "value", moments.complement_variance[name].ravel()
        dataset["mean"], dataset["sd"] = ("value", mean), ("value", sd)
        if len(sites.points) == 1 and not kriging:
            quantiles = _compute_prior_quantiles(problem.joint, name)
            dataset["prior_quantiles"] = ("level", "value"), quantiles
            dataset["level"] = "level", QUANTILE_LEVELS[::2]
        if "subspace" in groups and informed is not None:
            directions = _map_directions(problem.joint, name, x, informed.vectors[:MAX_DIRECTIONS])
            directions = kriging.apply_weights(directions) if kriging else directions
            dataset["directions"] = ("direction", "value"), directions
    return groups


def _describe_sites(sites: FieldDiscretisation) -> DatasetSpec:
    """Return a field's group with the geometry of its `sites`."""
    dataset: dict[str, tuple[Any, ...]] = {"points": (("axis", "value"), sites.points)}
    attributes: dict[str, Any] = {"on_cells": int(sites.is_cellwise)}
    if (grid := sites.grid) is not None and len(grid.shape) > 1:
        vertices = grid.vertices
        dataset["vertices"] = ("axis", "vertex"), vertices.reshape(len(vertices), -1)
        dataset["cells"] = ("corner", "cell"), connect_lattice(vertices.shape[1:])
        attributes = {"on_cells": 1, "grid_shape": np.array(grid.shape)}
    elif sites.basis is not None:
        mesh = sites.basis.mesh
        dataset["vertices"] = ("axis", "vertex"), mesh.p[:, : mesh.nvertices]
        dataset["cells"] = ("corner", "cell"), mesh.t
    if sites.zones is not None:
        dataset["zones"] = "cell", sites.zones
    if not sites.active_mask.all():
        dataset["active"] = "value", sites.active_mask.astype(np.int8)
    return DatasetSpec(dataset, attributes, has_index_coordinates=False)


def _map_directions(joint: JointPrior, name: str, x: Floats, directions: Floats) -> Floats:
    """Return the change of the parameter `name` along each of `directions`, which are rows in z.

    For a field it is that of the Gaussian field, with any parents at their median over `x`.
    """
    prior, slices = joint.priors[name], joint.layout.slices
    if not isinstance(prior, Field):
        transform = joint.linearise_natural(np.zeros(joint.dim))
        return transform.apply_jacobian(directions)[:, slices[name]]
    medians = {parent: np.median(x[..., slices[parent]], axis=(0, 1)) for parent in prior.parents}
    return prior.freeze_parents(medians).apply_root(directions[:, slices[name]])


def _compute_prior_quantiles(joint: JointPrior, name: str) -> Floats:
    """Return each value's 5%, 50% and 95% prior quantiles; their logarithm for a log prior."""
    prior, columns = joint.priors[name], joint.layout.slices[name]
    z, size = ndtri(QUANTILE_LEVELS[::2])[:, None], columns.stop - columns.start
    transform: Any = np.log if prior.logarithmic else np.asarray
    if prior.parents or (isinstance(prior, Field) and not prior.is_affine):
        count = int(np.clip(MAX_PRIOR_ELEMENTS // joint.dim, MIN_PRIOR_DRAWS, MAX_PRIOR_DRAWS))
        draws = joint.transform_latent(np.random.default_rng(0).standard_normal((count, joint.dim)))
        return transform(np.nanquantile(draws[:, columns], QUANTILE_LEVELS[::2], axis=0))
    if prior.bounded or not prior.is_affine:  # its values are independent
        return transform(prior.transform_latent(z * np.ones(size)))
    derivatives = joint.compute_natural_scales(np.zeros(joint.dim))[columns]
    norms = estimate_row_norms(
        lambda a: prior.apply_root(a.T).T, lambda a: prior.apply_root_transposed(a.T).T, size
    )
    return transform(prior.transform_latent(np.zeros(size))) + z * derivatives * norms


def iter_field_groups(groups: Mapping[str, "xr.Dataset"]) -> Iterator[tuple[str, "xr.Dataset"]]:
    """Yield the name and the group of each field."""
    for name in groups["posterior"].data_vars:
        if FIELD_GROUP_PREFIX + str(name) in groups:
            yield str(name), groups[FIELD_GROUP_PREFIX + str(name)]


def get_field_draws(groups: Mapping[str, "xr.Dataset"], name: str) -> "xr.DataArray":
    """Return the draws of a field: the kriged ones, if its parameter is at pilot points."""
    group = groups[FIELD_GROUP_PREFIX + name]
    return group[KRIGED_DRAWS] if KRIGED_DRAWS in group else groups["posterior"][name]


def select_samples(groups: Mapping[str, "xr.Dataset"], name: str, count: int) -> Floats:
    """Return `count` evenly spaced, flat draws of a field; their logarithm for a log prior."""
    draws = get_field_draws(groups, name).values
    indices = np.linspace(0, draws.shape[0] * draws.shape[1] - 1, 2 * count + 1)[1::2].astype(int)
    selected = draws[np.unravel_index(indices, draws.shape[:2])].reshape(count, -1)
    return np.log(selected) if groups[FIELD_GROUP_PREFIX + name].attrs["log"] else selected


def compute_field_quantiles(groups: Mapping[str, "xr.Dataset"], name: str) -> Floats:
    """Return a field's quantiles, shape (levels, values); their logarithm for a log prior."""
    draws = get_field_draws(groups, name).values
    blocks = iter_scalar_chunks(draws.reshape(*draws.shape[:2], -1))
    values = np.hstack([np.quantile(block, QUANTILE_LEVELS, axis=(0, 1)) for block in blocks])
    return np.log(values) if groups[FIELD_GROUP_PREFIX + name].attrs["log"] else values
