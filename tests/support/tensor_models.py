"""Small models of Kronecker operators, and their assembled counterparts as references."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

import retrodict as rd

PLATE_PARAMETERS = {"k": np.array([0.3, -0.2, 0.5]), "s": 40.0, "h": 2.0}


def assemble_operator(operator):
    return sp.csr_array(operator @ np.eye(operator.shape[1]))


def build_linear_elements(node_count):
    """Return the values and derivatives at two Gauss points of each graded cell, and weights."""
    widths = np.diff(np.linspace(0, 1, node_count) ** 1.3)
    left, right = np.eye(node_count)[:-1], np.eye(node_count)[1:]
    fractions = (1 + np.array([-1, 1]) / np.sqrt(3)) / 2
    values = np.stack([(1 - f) * left + f * right for f in fractions], 1).reshape(-1, node_count)
    derivatives = np.repeat((right - left) / widths[:, None], 2, axis=0)
    return values, derivatives, np.repeat(widths / 2, 2)


def compute_plate_terms(u, u_x, k, s, load):
    return jnp.exp(k) * u**3 - s * load, 0.3 * jnp.tanh(u) ** 2 * u_x


def compute_edge_loss(u, h):
    return h * u**2


def observe_plate(y, h):
    return y + 0.1 * h * y**2


def build_plate_model(node_counts=(12, 5), preconditioner=None, is_assembled=False, **options):
    """Return a non-linear plate of continuous elements, with a field and a term on one edge.

    With `is_assembled` it has sparse matrices and a direct solver. `options` go to `rd.Krylov`.
    """
    (vx, dx, wx), (vy, dy, wy) = map(build_linear_elements, node_counts)
    mx, my = vx.T * wx @ vx, vy.T * wy @ vy
    ax, ay = dx.T * wx @ dx + 2 * vx.T * wx @ dx + mx, dy.T * wy @ dy
    edge = np.eye(node_counts[0])[-1:]
    zones = np.eye(3)[np.arange(len(wx)) * 3 // len(wx)]

    def build_operator(*products):
        operator = rd.Kronecker(*products)
        return assemble_operator(operator) if is_assembled else operator

    interior = rd.Term(
        compute_plate_terms,
        test=[build_operator([a.T * wx, vy.T * wy]) for a in (vx, dx)],
        state={"u": build_operator([vx, vy]), "u_x": build_operator([dx, vy])},
        fields={"k": sp.csr_array(np.kron(zones, np.ones((len(wy), 1))))},
        constants={"load": np.linspace(0, 1, len(wx) * len(wy))},
        bounds={"u": (None, 50.0)},
    )
    boundary = rd.Term(
        compute_edge_loss,
        test=build_operator([edge.T, vy.T * wy]),
        state={"u": build_operator([edge, vy])},
    )
    inverse = rd.FastDiagonalisation([ax, ay], [mx, my], shift=10)
    size = np.prod(node_counts)
    return rd.ResidualModel(
        terms=[interior, boundary],
        linear=build_operator([ax, my], [mx, ay]),
        outputs=sp.eye_array(size, format="csr")[[1, size // 2, size - 2]],
        observe=observe_plate,
        mass=build_operator([mx, my]),
        solver=None
        if is_assembled
        else rd.Krylov(preconditioner or (lambda _: inverse), **options),
    )
