"""The Matérn prior as the solution of (κ² − Δ)^(α/2) x = white noise (Lindgren et al. 2011)."""

from dataclasses import replace
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, validate_finite, validate_positive_number
from retrodict.probability.fields import Field, Transform, validate_angle
from retrodict.probability.matern_family import MaternFamily
from retrodict.probability.matern_grid_root import build_grid_root
from retrodict.probability.matern_root import MaternOptions, MaternRoot
from retrodict.probability.roots import Root, RootFamily, build_rotation
from retrodict.probability.sites import FieldDiscretisation, build_lattice_basis, build_sites

MAX_POWER = 4


class Matern(Field):
    """A Gaussian field with a Matérn covariance. It holds no dense matrix, at any size.

    where: a scikit-fem mesh, for values at its vertices; a continuous scalar basis; a tuple of a
        grid's axes; an `rd.Grid` without inactive cells; or positions on a line.
    sd, mean: one number, one for each value, or a parameter's name. They describe the Gaussian
        field, before `log`, `bounds` or `transform`.
    log: True if the Gaussian field is the natural logarithm, and 10 if it is log10.
    median: in place of `mean`, the centre of the field in its own units.
    length: √(8ν)/κ, the distance at which the correlation is about 0.13; or one for each axis.
        Each may be a parameter's name.
    angle: degrees anticlockwise from the x axis to the first length's direction.
    nu: the smoothness. ν + dimension/2 must be 1, 2, 3 or 4, and is 2 by default.
    robin: β in the boundary condition n·Θ∇x + βx = 0, where the anisotropy Θ has determinant 1.
        By default, the value that minimises boundary effects.
    rescale: whether to normalise every value to `sd`, correcting boundary and mesh effects.
    bounds: (low, high), between which the field is mapped. With mean 0 and sd 1, each value is
        uniform, or log-uniform with `log`.
    transform: a pointwise function of the Gaussian field, in NumPy or jax.numpy.
    """

    nu: float
    rescale: bool
    _options: MaternOptions

    def __init__(
        self,
        where: Any,
        *,
        sd: Any,
        length: Any,
        mean: Any = 0.0,
        log: bool | int = False,
        median: Any = None,
        angle: float = 0.0,
        nu: float | None = None,
        robin: Any = None,
        rescale: bool = True,
        bounds: Any = None,
        transform: Transform | None = None,
    ) -> None:
        self._set_attributes(sites=_connect_centres(build_sites(where, "Matern")))
        self._set_marginals(sd, mean, median, log, bounds, transform)
        if self.sites.basis is None or self.sites.is_cellwise:
            raise InputError(
                "Matern needs values at the vertices of a mesh or a grid. For scattered points or "
                "for cells, use rd.KernelField."
            )
        if self.sites.basis.mesh.refdom.brefdom is None:
            raise InputError("Matern cannot take a mesh of wedges. Use rd.KernelField.")
        dimension = len(self.sites.points)
        rotation = build_rotation(validate_angle("Matern", angle, dimension), dimension)
        nu = 2 - dimension / 2 if nu is None else validate_positive_number(nu, "Matern's nu")
        allowed_nu = [a - dimension / 2 for a in range(1, MAX_POWER + 1) if a > dimension / 2]
        if nu not in allowed_nu:
            raise InputError(
                f"In {dimension}-D, Matern's nu can be {', '.join(f'{a:g}' for a in allowed_nu)}, "
                f"not {nu:g}. rd.KernelField(kernel={nu:g}) takes any."
            )
        if robin is not None and (
            (robin := validate_finite(robin, "Matern's robin")).ndim or robin < 0
        ):
            raise InputError("Matern's robin must be one number, zero or more.")
        options = MaternOptions(self.sites.basis, rotation, nu, robin, bool(rescale))
        self._set_attributes(nu=nu, rescale=options.rescale, _options=options)
        self._set_length(length)

    def _build_fingerprint(self, anisotropy: Floats) -> Floats:
        """Return the numbers that identify the correlation with this `anisotropy`."""
        basis, _, nu, robin, rescale = self._options
        robin_key = -1 if robin is None else robin
        return np.r_[anisotropy.ravel(), nu, robin_key, rescale, basis.mesh.t.ravel()]

    def _build_root(self, lengths: Floats) -> tuple[Root, Floats]:
        anisotropy = self._options.rotation / np.reshape(lengths, (-1, 1))
        scaled = np.sqrt(8 * self.nu) * anisotropy
        root = build_grid_root(self.sites, self._options, scaled) or MaternRoot(
            self._options, scaled
        )
        return root, self._build_fingerprint(anisotropy)

    def _build_family(self) -> tuple[RootFamily, Floats]:
        return MaternFamily(self._options), self._build_fingerprint(self._options.rotation)


def _connect_centres(sites: FieldDiscretisation) -> FieldDiscretisation:
    """Return `sites`, with a mesh through the centres if they are the cells of a `Grid`."""
    if sites.grid is None:
        return sites
    if min(sites.shape) < 2 or not sites.active_mask.all():
        raise InputError(
            f"Matern needs a grid with two or more cells on each axis, all active, not "
            f"{sites.grid!r}. rd.KernelField(kernel=1) takes any grid."
        )
    return replace(sites, basis=build_lattice_basis(sites.points, sites.shape))
