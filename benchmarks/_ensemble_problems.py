"""The inverse problems of `ensemble.py`: a model, a prior and seeded synthetic data sets."""

import zlib
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from _ensemble_models import CatchmentModel, PumpingTestModel, ThroughflowModel, TracerModel

import retrodict as rd


def build_darcy():
    model = ThroughflowModel(40, well_counts=(6, 5))
    return model, {"log_k": rd.Matern(model.grid.axes, sd=1, length=0.4)}, 0.02


def build_pumping_test():
    model = PumpingTestModel(24)
    log_k = rd.Matern(model.grid.axes, sd=1, length=0.4)
    return model, {"log_k": log_k, "log_storage": rd.Normal(0, 0.5)}, 0.02


def build_pilot_points():
    prior = {
        "k": rd.LogUniform(0.1, 10, size=36),
        "recharge": rd.Uniform(0.5, 1.5, size=4),
        "river_conductance": rd.LogUniform(2, 50),
    }
    return CatchmentModel(20), prior, np.append(np.full(20, 0.02), 0.05)


def build_tracer():
    model = TracerModel(24, 16)
    noise_sd = np.append(np.full(48, 0.03), np.full(12, 0.02))
    return model, {"log_k": rd.Matern(model.grid.axes, sd=1, length=0.5)}, noise_sd


def build_high_variance():
    model = ThroughflowModel(24, well_counts=(5, 5), log_forecasts=True)
    return model, {"log_k": rd.Matern(model.grid.axes, sd=2, length=0.4)}, 0.01


PROBLEM_BUILDERS = {
    "darcy": build_darcy,
    "pumping_test": build_pumping_test,
    "pilot_points": build_pilot_points,
    "tracer": build_tracer,
    "high_variance": build_high_variance,
}


@dataclass(frozen=True)
class Case:
    """One data set of one problem. A row of parameters follows the order of `prior`, flattened."""

    name: str
    data_index: int
    model: object
    prior: dict
    noise_sd: np.ndarray
    data: np.ndarray
    truth: np.ndarray

    def run_model(self, **parameters):
        """Return the predicted data and the dictionary of forecasts."""
        solution = self.model.solve(**parameters)
        return solution.predicted, self.model.compute_forecasts(solution)

    @cached_property
    def problem(self):
        """The black box without derivatives, which returns its forecasts."""
        model = rd.BlackBox(self.run_model)
        return rd.Problem(model, self.prior, self.data, rd.GaussianNoise(sd=self.noise_sd))

    @cached_property
    def forecast_names(self):
        return list(self.run_model(**self.split_row(self.truth))[1])

    def split_row(self, row):
        """Return `{name: value}` for one row of parameters."""
        return self.problem.joint.layout.unpack(row)

    def run_batch(self, rows):
        """Return the predictions (rows, data) and the forecasts (rows, forecasts) of `rows`."""
        outputs = [self.run_model(**self.split_row(row)) for row in rows]
        predictions = np.array([predicted for predicted, _ in outputs])
        return predictions, np.array([list(forecasts.values()) for _, forecasts in outputs])

    def build_adjoint_problem(self):
        """Return the equal problem whose model has an adjoint, and no forecasts."""
        solutions = {}

        def solve_once(parameters):
            key = b"".join(np.asarray(parameters[name]).tobytes() for name in self.prior)
            if key not in solutions:
                if len(solutions) == 16:
                    del solutions[next(iter(solutions))]
                solutions[key] = self.model.solve(**parameters)
            return solutions[key]

        def predict_data(**parameters):
            return solve_once(parameters).predicted

        def apply_adjoint(weights, **parameters):
            return self.model.apply_adjoint(solve_once(parameters), weights)

        return replace(self.problem, model=rd.BlackBox(predict_data, adjoint=apply_adjoint))


@cache
def build_problem_parts(name):
    return PROBLEM_BUILDERS[name]()


def build_case(name, data_index):
    """Return the `Case` whose truth and noise are drawn with a seed made from the arguments."""
    model, prior, noise_sd = build_problem_parts(name)
    noise_sd = np.broadcast_to(noise_sd, len(model.data_positions)).copy()
    generator = np.random.default_rng([zlib.crc32(name.encode()), data_index])
    template = Case(name, data_index, model, prior, noise_sd, np.zeros_like(noise_sd), None)
    joint = template.problem.joint
    truth = joint.transform_latent(generator.standard_normal(joint.layout.size))
    predicted = template.run_batch([truth])[0][0]
    return replace(template, data=generator.normal(predicted, noise_sd), truth=truth)
