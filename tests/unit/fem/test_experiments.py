"""`experiments=` of `rd.fem.pde`, against separate models and finite differences."""

import pickle

import cloudpickle
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from experiment_cases import (
    SENSORS,
    WELLS,
    build_model,
    build_square,
    list_well_experiments,
    nonlinear_conduction,
    recharge,
)
from scipy.sparse.linalg import splu

import retrodict as rd
from retrodict.models.layout import Layout
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.elimination import SymmetricElimination

K = {"k": np.array([0.7, 2.0])}
TIME = {"time": rd.Time(1, steps=6), "times": [0.5, 1.0]}
slow = pytest.mark.slow


def cooling(u, ambient):
    return 3 * (ambient - u)


def scale_readings(y, gain):
    return gain * jnp.diff(y.ravel())


def advection(u, grad_u, k):
    return jnp.array([0.3, 0.0]) * u - k * grad_u


def absorption(u, frequency):
    return (frequency**2 + 2j * frequency) * u


def compute_level(position, q):
    return q * position[1]


def build_case(name, shared, experiments, extra_parameters=(), marks=slow):
    return pytest.param(shared, experiments, K | dict(extra_parameters), id=name, marks=marks)


CASES = [
    build_case(
        "loads",
        {},
        [
            {"points": rd.fem.PointSource(WELLS[0], 1.0)},
            {"fixed": {"left": compute_level}, "sensors": [rd.fem.Outflow("left"), SENSORS[0]]},
            {"source": recharge, "inflow": {"top": 2.0}},
            {},
        ],
        {"q": 1.5},
        marks=(),
    ),
    build_case("fixed boundaries", {}, [{"source": 1}, {"fixed": {"left": 0, "right": 1}}]),
    build_case("nonlinear", {"flux": nonlinear_conduction}, list_well_experiments()[:2], marks=()),
    build_case("nonsymmetric", {"flux": advection}, list_well_experiments()),
    build_case("quadratic", {"order": 2}, list_well_experiments()),
    build_case("iterative", {"solver": rd.Krylov(tolerance=1e-12)}, list_well_experiments()),
    build_case("observe", {"observe": scale_readings}, list_well_experiments(), {"gain": 2.0}),
    build_case("own observe", {"source": 1}, [{"observe": scale_readings}, {}], {"gain": 2.0}),
    build_case(
        "Robin", {"inflow": {"right": cooling}}, [{"constants": {"ambient": t}} for t in (1, 5)]
    ),
    build_case(
        "complex",
        {"unknowns": {"u": "complex"}, "source": absorption},
        [
            overrides | {"constants": {"frequency": frequency}}
            for frequency in (1, 2)
            for overrides in list_well_experiments()[:2]
        ],
    ),
    build_case("transient", TIME, list_well_experiments()[:2], marks=()),
    build_case(
        "transient with own times and starts",
        TIME | {"flux": advection},
        [
            {"times": [0.8], "initial": compute_level, "sensors": [rd.fem.Outflow("left")]},
            {"initial": 1, "fixed": {"left": 0, "right": 1}},
            {"source": recharge, "times": [[0.2], [0.3, 0.9], [1.0]], "observe": scale_readings},
        ],
        {"q": 1.5, "gain": 2.0},
    ),
    build_case(
        "nonlinear transient", TIME | {"flux": nonlinear_conduction}, list_well_experiments()
    ),
    build_case(
        "waves", TIME | {"inertia": 1, "time": rd.Time(1, steps=40)}, [{"source": 1}, {"source": 2}]
    ),
]


def call_with_own_parameters(model, parameters):
    return model(**{k: v for k, v in parameters.items() if k in model._signature.required})


@pytest.mark.parametrize(("shared", "experiments", "parameters"), CASES)
def test_outputs_and_derivatives_equal_those_of_separate_models(shared, experiments, parameters):
    model = build_model(**shared, experiments=experiments)
    separate = [
        call_with_own_parameters(build_model(**shared | e), parameters) for e in experiments
    ]
    outputs = model(**parameters)
    is_uniform = len({part.shape for part in separate}) == 1
    expected = np.stack(separate) if is_uniform else np.concatenate([p.ravel() for p in separate])
    np.testing.assert_allclose(outputs, expected, rtol=1e-8, atol=1e-11, strict=True)

    layout, rng = Layout.from_values(parameters), np.random.default_rng(0)
    x, equations = layout.pack(parameters, ""), model.get_equations(layout)
    direction, step = rng.standard_normal(len(x)), 1e-5
    forward, backward = (model(**layout.unpack(x + h * direction)) for h in (step, -step))
    difference = (forward - backward).ravel() / (2 * step)
    jacobian = np.column_stack([model.sensitivities(**parameters)[name] for name in parameters])
    np.testing.assert_allclose(jacobian @ direction, difference, rtol=1e-5, atol=1e-7)
    difference = difference.view(float)
    weights = rng.standard_normal(len(difference))
    with use_double_precision():
        linearisation = equations.linearise_model(x)
        # Products after the first may use the adjoint states of the sensors.
        gradients = [linearisation.apply_adjoint(weights) for _ in range(2)]
        np.testing.assert_allclose(linearisation.apply_jacobian(direction), difference, 1e-5, 1e-7)
    np.testing.assert_allclose(np.dot(gradients, direction), weights @ difference, rtol=1e-5)


class CountingSolver:
    """A `solver` that records the size of each matrix that it factorises."""

    def __init__(self):
        self.sizes = []

    def __call__(self, matrix):
        self.sizes.append(matrix.shape[0])
        factor = splu(sp.csc_array(matrix))

        def solve_system(rhs):
            return factor.solve(rhs)

        solve_system.transposed = lambda rhs: factor.solve(rhs, "T")
        return solve_system


@pytest.mark.parametrize(
    ("shared", "experiments", "expected_count"),
    [
        ({}, [*list_well_experiments(), {"fixed": {"left": 2}}], 1),
        ({"inflow": {"right": cooling}}, [{"constants": {"ambient": t}} for t in (1, 5)], 1),
        ({}, [*list_well_experiments(), {"fixed": {"right": 1}}, {"fixed": {"right": 2}}], 2),
    ],
)
def test_each_distinct_matrix_is_factorised_once(shared, experiments, expected_count):
    solver, layout = CountingSolver(), Layout.from_values(K)
    model = build_model(**shared, experiments=experiments, solver=solver)
    with use_double_precision():
        linearisation = model.get_equations(layout).linearise_model(K["k"])
        linearisation.apply_adjoint(linearisation.apply_jacobian(np.ones(2)))
    assert solver.sizes == [build_square().nvertices] * expected_count
    model.sensitivities(k=[1, 3])
    assert len(solver.sizes) == 2 * expected_count


def test_transient_experiments_factorise_as_often_as_one():
    one, several, experiments = CountingSolver(), CountingSolver(), list_well_experiments()
    build_model(**TIME, **experiments[0], solver=one)(**K)
    build_model(**TIME, experiments=experiments, solver=several)(**K)
    assert several.sizes == one.sizes


def test_blocked_substitution_solves_many_columns():
    basis = skfem.Basis(skfem.MeshTri().refined(5), skfem.ElementTriP1())
    form = skfem.BilinearForm(lambda u, v, _: u * v + (u.grad * v.grad).sum(axis=0))
    matrix = sp.csr_array(skfem.enforce(form.assemble(basis), D=np.arange(3)))
    matrix.eliminate_zeros()
    factorise = SymmetricElimination(matrix, column_count=8)
    assert factorise._solver._is_blocked
    factor = factorise(matrix[factorise.entries], verify=True)
    rhs = np.random.default_rng(0).standard_normal((basis.N, 8))
    np.testing.assert_allclose(matrix @ factor.solve(rhs), rhs, atol=1e-10)
    np.testing.assert_allclose(matrix.T @ factor.transposed(rhs), rhs, atol=1e-10)


def test_own_arguments_update_the_shared_ones():
    experiments = {
        "added": {"fixed": {"top": 3}},
        "other kind": {"inflow": {"right": 2}},
        "removed": {"fixed": {"right": None}, "source": lambda heat: heat},
    }
    model = build_model(
        fixed={"left": 0, "right": 1}, constants={"heat": 4}, experiments=experiments
    )
    expected = [
        build_model(fixed={"left": 0, "right": 1, "top": 3})(**K),
        build_model(inflow={"right": 2})(**K),
        build_model(source=4)(**K),
    ]
    np.testing.assert_allclose(model(**K), expected, rtol=1e-10)
    assert model.experiment_names == tuple(experiments)
    readings = rd.fem.sensors(model, SENSORS) @ model.state(**K)
    np.testing.assert_allclose(readings, np.ravel(expected), rtol=1e-10)
    np.testing.assert_array_equal(pickle.loads(cloudpickle.dumps(model))(**K), model(**K))


@slow
@pytest.mark.parametrize("arguments", [{}, TIME], ids=["steady", "transient"])
def test_refined_model_equals_the_refined_separate_models(arguments):
    heat = np.linspace(1, 2, build_square().nelements)
    experiments = [{"source": lambda heat: heat, "constants": {"heat": heat}}, {"source": 3}]
    model = build_model(**arguments, experiments=experiments)
    fine, prolongation, _ = model.refine_mesh()
    expected = [
        build_model(**arguments, **overrides).refine_mesh().model(**K) for overrides in experiments
    ]
    np.testing.assert_allclose(fine(**K), expected, rtol=1e-10)
    readings = fine.form.outputs @ (prolongation @ (state := model.state(**K)))
    np.testing.assert_allclose(readings, model.form.outputs @ state, rtol=1e-10)


@slow
def test_transient_experiments_are_observed_at_other_times():
    model = build_model(**TIME, experiments=list_well_experiments())
    expected = build_model(**TIME | {"times": [0.7]}, experiments=list_well_experiments())(**K)
    np.testing.assert_allclose(model.observing(times=[0.7])(**K), expected, strict=True)
    forecast = model.observing(rd.fem.sensors(model, SENSORS), times=[0.7])
    np.testing.assert_allclose(forecast(**K), expected.reshape(1, -1), strict=True)


@slow
@pytest.mark.parametrize("arguments", [{}, TIME], ids=["steady", "transient"])
def test_oscillation_in_one_experiment_is_refused(arguments):
    experiments = [{}, {"fixed": {"right": 1}}]
    with pytest.raises(rd.SolveError, match="oscillates"):
        build_model(**arguments, flux=advection, experiments=experiments)(k=[0.005, 0.005])


def test_pure_neumann_problem_reads_differences():
    inflow = {"left": rd.fem.Total(3), "right": rd.fem.Total(-3)}
    sensors = [rd.fem.Difference("left", "right"), rd.fem.Difference([(0, 0.5), (0.5, 1)], (1, 0))]
    model = build_model(fixed=None, inflow=inflow, sensors=[*sensors, (0.5, 0)], ground=(0.5, 0.5))
    drops = 3 * 0.5 / K["k"]  # across each zone, by Ohm's law
    np.testing.assert_allclose(model(**K), [drops.sum(), drops.sum(), drops[1], 0], atol=1e-10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"experiments": []}, "at least one dictionary"),
        ({"experiments": {"source": 1}}, r"experiments\['source'\] must be a dictionary"),
        ({"experiments": [{"sensor": SENSORS}]}, "has the key 'sensor'.*'sensors'"),
        ({"experiments": [{"order": 2}]}, "'order', which all experiments share"),
        ({"experiments": [{}, {"inflow": {"north": 1}}]}, r"In experiments\[1\].*'north'"),
        ({"experiments": [{}] * 1001}, "the limit is 1,000"),
        ({"experiments": [{}], "sensors": None}, "needs sensors="),
        ({"experiments": [{}, {}], "constants": {"heat": 1}}, "No function asks for 'heat'"),
        ({"experiments": [{}, {"initial": "steady"}]} | TIME, "in all experiments or in none"),
        ({"fixed": None}, "ground="),
        ({"fixed": None, "ground": (0, 0), "inflow": {"left": 1}}, "sum to 1"),
        ({"ground": (2, 0)}, "outside the mesh"),
        ({"sensors": rd.fem.Difference(SENSORS, SENSORS[:2])}, "3 readings.* 2"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(rd.InputError, match=message):
        build_model(**arguments)


def test_data_in_another_order_are_refused():
    import pandas as pd

    wells = dict(zip("ab", list_well_experiments(), strict=False))
    model, prior = build_model(experiments=wells), {"k": rd.LogNormal([1, 1], 1)}
    with pytest.raises(rd.InputError, match=r"shape \(3, 2\)"):
        rd.Problem(model, prior, model(**K).T, rd.GaussianNoise(sd=0.1))
    model = build_model(experiments=wells, sensors=WELLS[:2])
    data = pd.DataFrame(model(**K), index=["a", "b"], columns=["a", "b"])
    rd.Problem(model, prior, data, rd.GaussianNoise(sd=0.1))
    with pytest.raises(rd.InputError, match="in the model's order: 'a', 'b'"):
        rd.Problem(model, prior, data[::-1], rd.GaussianNoise(sd=0.1))


@pytest.mark.parametrize("is_reciprocal", [True, False])
def test_tomography_gradient_matches_differences(is_reciprocal):
    electrodes = [(0, 0), (0.5, 0), (1, 0), (1, 0.5), (1, 1), (0.5, 1), (0, 1), (0, 0.5)]
    pairs = list(zip(electrodes, np.roll(electrodes, 1, axis=0), strict=True))
    model = build_model(
        4,
        fixed=None,
        ground=(0, 0),
        fields={"k": "vertices"},
        sensors=[rd.fem.Difference(*pair) for pair in (pairs if is_reciprocal else [SENSORS[:2]])],
        experiments=[
            {"points": rd.fem.PointSource(pair, [10.0**i, -(10.0**i)])}
            for i, pair in enumerate(pairs, -4)
        ],
    )
    rng = np.random.default_rng(0)
    k, direction = np.exp(rng.standard_normal((2, build_square(4).nvertices)))
    difference = (model(k=k + 1e-5 * direction) - model(k=k - 1e-5 * direction)).ravel() / 2e-5
    weights = rng.standard_normal(len(difference)) / abs(model(k=k)).ravel()
    equations = model.get_equations(Layout.from_values({"k": k}))
    with use_double_precision():
        linearisation = equations.linearise_model(k)
        gradients = [linearisation.apply_adjoint(weights) for _ in range(2)]
    assert (vars(equations)["_reciprocity"] is not None) == is_reciprocal
    np.testing.assert_allclose(np.dot(gradients, direction), weights @ difference, rtol=1e-5)
    np.testing.assert_allclose(gradients[0], gradients[1], atol=1e-9 * abs(gradients[0]).max())
