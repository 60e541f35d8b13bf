"""Cheap groundwater models with hand-written adjoints, for `ensemble.py`.

Each uses cell-centred finite volumes on square cells, and one banded factorisation per operator.
A model has three methods: `solve(**parameters)` returns a `Solution`,
`compute_forecasts(solution)` a dictionary of scalars, and `apply_adjoint(solution, weights)` the
gradient of `weights @ solution.predicted` with respect to each parameter. Its `data_positions`
and `parameter_positions` are for distance-based localisation.
"""

from types import SimpleNamespace

import numpy as np
from scipy.linalg import lapack


class Solution(SimpleNamespace):
    """The `predicted` data of one solve, and the intermediate values that its adjoint needs."""


class Grid:
    """Square cells on a rectangle of height 1. Cell (i, j) has the index i * `ny` + j."""

    def __init__(self, nx, ny):
        self.shape, self.ny, self.size, self.spacing = (nx, ny), ny, nx * ny, 1 / ny
        self.axes = tuple((np.arange(count) + 0.5) / ny for count in self.shape)
        self.centres = np.stack(np.meshgrid(*self.axes, indexing="ij"), axis=-1).reshape(-1, 2)
        index = np.arange(self.size).reshape(self.shape)
        self.west, self.east = index[0], index[-1]
        # The two cells of each interior face; the faces normal to x come first.
        self.lower = np.concatenate([index[:-1].ravel(), index[:, :-1].ravel()])
        self.upper = np.concatenate([index[1:].ravel(), index[:, 1:].ravel()])
        self.offset = self.upper - self.lower
        self.band_index = self.lower * (ny + 1) + self.offset

    def find_cells(self, points):
        """Return the index of the cell that contains each row (x, y) of `points`."""
        i, j = (np.asarray(points) * self.ny).astype(int).T
        return np.ravel_multi_index((i, j), self.shape)

    def sum_faces(self, lower_values, upper_values):
        """Return, for each cell, the sum of the values that its faces assign to it."""
        total = np.bincount(self.lower, lower_values, self.size)
        return total + np.bincount(self.upper, upper_values, self.size)

    def compute_drops(self, values):
        """Return the lower cell's value minus the upper cell's, on the last axis of `values`."""
        return values.take(self.lower, axis=-1) - values.take(self.upper, axis=-1)


class FlowOperator:
    """The factorised matrix of -div(k grad h) + `diagonal` h, with harmonic means on faces."""

    def __init__(self, grid, k, diagonal):
        self.grid, self.k = grid, k
        lower_k, upper_k = k[grid.lower], k[grid.upper]
        self.lower_share = upper_k / (lower_k + upper_k)
        self.conductance = 2 * lower_k * self.lower_share
        band = np.zeros((grid.size, grid.ny + 1))
        band[:, 0] = diagonal + grid.sum_faces(self.conductance, self.conductance)
        band.ravel()[grid.band_index] = -self.conductance
        self.factor, status = lapack.dpbtrf(band.T, lower=1, overwrite_ab=1)
        if status:
            raise np.linalg.LinAlgError(f"dpbtrf returned info = {status}.")

    def solve(self, source):
        return lapack.dpbtrs(self.factor, source, lower=1)[0]

    def compute_fluxes(self, head):
        """Return the flow through each interior face, from its lower to its upper cell."""
        return self.conductance * self.grid.compute_drops(head)

    def compute_log_k_gradient(self, conductance_gradient):
        """Return the gradient with respect to log k, given that with respect to `conductance`."""
        scaled = conductance_gradient * self.conductance
        lower_values = scaled * self.lower_share
        return self.grid.sum_faces(lower_values, scaled - lower_values)


def make_well_positions(column_count, row_count, width=1.0):
    """Return a jittered lattice of points in [0, `width`] x [0, 1], with shape (wells, 2)."""
    counts = np.array([column_count, row_count])
    lattice = np.indices(counts).reshape(2, -1).T
    jitter = np.random.default_rng(0).uniform(0.2, 0.8, lattice.shape)
    return (lattice + jitter) / counts * [width, 1]


def make_point_source(grid, point):
    return np.bincount(grid.find_cells([point]), minlength=grid.size).astype(float)


def solve_throughflow(grid, log_k):
    """Return the operator and the heads, for a head of 1 on the west side and 0 on the east."""
    k = np.exp(log_k).ravel()
    diagonal, source = np.zeros((2, grid.size))
    diagonal[grid.east] = 2 * k[grid.east]
    diagonal[grid.west] = source[grid.west] = 2 * k[grid.west]
    operator = FlowOperator(grid, k, diagonal)
    return operator, operator.solve(source)


def apply_throughflow_adjoint(operator, head, head_gradient):
    """Return the gradient with respect to log k, given that with respect to the heads."""
    grid, adjoint = operator.grid, operator.solve(head_gradient)
    gradient = operator.compute_log_k_gradient(
        -grid.compute_drops(adjoint) * grid.compute_drops(head)
    )
    for cells, boundary_head in ((grid.west, 1), (grid.east, 0)):
        gradient[cells] += 2 * operator.k[cells] * adjoint[cells] * (boundary_head - head[cells])
    return gradient


class ThroughflowModel:
    """Steady flow across the unit square. The data are heads.

    With `log_forecasts`, the forecasts that scale with k are returned as logarithms: at a high
    variance their tails are too heavy for any sample to determine a standard deviation.
    """

    def __init__(self, cells_per_side, well_counts, log_forecasts=False):
        self.grid = grid = Grid(cells_per_side, cells_per_side)
        self.wells = grid.find_cells(make_well_positions(*well_counts))
        self.data_positions = grid.centres[self.wells]
        self.parameter_positions = {"log_k": grid.centres}
        self.forecast_cells = grid.find_cells([(0.34, 0.41), (0.67, 0.97)])
        self.new_well = make_point_source(grid, (0.51, 0.61))
        self.block = np.flatnonzero(np.abs(grid.centres - [0.7, 0.3]).max(axis=1) < 0.15)
        self.log_forecasts = log_forecasts

    def solve(self, log_k):
        operator, head = solve_throughflow(self.grid, log_k)
        return Solution(predicted=head[self.wells], operator=operator, head=head)

    def compute_forecasts(self, solution):
        grid, operator, head = self.grid, solution.operator, solution.head
        outflow = 2 * operator.k[grid.east] * head[grid.east]
        total_outflow = outflow.sum()
        scaling_forecasts = {
            "outflow": total_outflow,
            "well_drawdown": self.new_well @ operator.solve(self.new_well),
            "peak_flux": np.abs(operator.compute_fluxes(head)).max() / grid.spacing,
        }
        if self.log_forecasts:
            scaling_forecasts = {f"log_{name}": np.log(x) for name, x in scaling_forecasts.items()}
        return scaling_forecasts | {
            "interior_head": head[self.forecast_cells[0]],
            "edge_head": head[self.forecast_cells[1]],
            "south_outflow_fraction": outflow[: grid.ny // 2].sum() / total_outflow,
            "block_head_range": np.ptp(head[self.block]),
            "block_log_k": np.log(operator.k[self.block]).mean(),
        }

    def apply_adjoint(self, solution, weights):
        head_gradient = np.bincount(self.wells, weights, self.grid.size)
        gradient = apply_throughflow_adjoint(solution.operator, solution.head, head_gradient)
        return {"log_k": gradient.reshape(self.grid.shape)}


class PumpingTestModel:
    """Drawdown around a well beside a river on the west side, by backward Euler.

    The data are the drawdowns at 12 wells after each of 10 steps. The pump then stops, and the
    forecasts cover the test and 4 steps of recovery.
    """

    TIME_STEP, PUMPING_STEP_COUNT, RECOVERY_STEP_COUNT = 0.04, 10, 4

    def __init__(self, cells_per_side):
        self.grid = grid = Grid(cells_per_side, cells_per_side)
        self.wells = grid.find_cells(make_well_positions(4, 3))
        self.data_positions = np.tile(grid.centres[self.wells], (self.PUMPING_STEP_COUNT, 1))
        self.parameter_positions = {"log_k": grid.centres}
        self.pump = make_point_source(grid, (0.55, 0.35))
        self.forecast_cells = grid.find_cells([(0.97, 0.97), (0.27, 0.68)])

    def solve(self, log_k, log_storage):
        grid, k = self.grid, np.exp(log_k).ravel()
        capacity = np.exp(log_storage) * grid.spacing**2 / self.TIME_STEP
        diagonal = np.full(grid.size, capacity)
        diagonal[grid.west] += 2 * k[grid.west]
        operator = FlowOperator(grid, k, diagonal)
        drawdown = np.zeros((self.PUMPING_STEP_COUNT + 1, grid.size))
        for step in range(self.PUMPING_STEP_COUNT):
            drawdown[step + 1] = operator.solve(capacity * drawdown[step] + self.pump)
        predicted = drawdown[1:, self.wells].ravel()
        return Solution(
            predicted=predicted, operator=operator, drawdown=drawdown, capacity=capacity
        )

    def compute_forecasts(self, solution):
        grid, operator = self.grid, solution.operator
        final = residual = solution.drawdown[-1]
        for _ in range(self.RECOVERY_STEP_COUNT):
            residual = operator.solve(solution.capacity * residual)
        river_conductance = 2 * operator.k[grid.west]
        depletion = river_conductance * final[grid.west]
        return {
            "pump_drawdown": self.pump @ final,
            "corner_drawdown": final[self.forecast_cells[0]],
            "residual_drawdown": residual[self.forecast_cells[1]],
            "river_depletion": depletion.sum(),
            "north_depletion_fraction": depletion[grid.ny // 2 :].sum() / depletion.sum(),
            "peak_depletion": depletion.max() / grid.spacing,
            "residual_depletion": river_conductance @ residual[grid.west],
            "cone_area": np.mean(final > 1.5 * final.mean()),
        }

    def apply_adjoint(self, solution, weights):
        grid, operator, drawdown = self.grid, solution.operator, solution.drawdown
        adjoint = np.zeros_like(drawdown)
        adjoint[:-1, self.wells] = np.reshape(weights, (self.PUMPING_STEP_COUNT, -1))
        for step in reversed(range(self.PUMPING_STEP_COUNT)):
            adjoint[step] = operator.solve(adjoint[step] + solution.capacity * adjoint[step + 1])
        adjoint, current = adjoint[:-1], drawdown[1:]
        products = grid.compute_drops(adjoint) * grid.compute_drops(current)
        gradient = operator.compute_log_k_gradient(-products.sum(axis=0))
        river_products = (adjoint[:, grid.west] * current[:, grid.west]).sum(axis=0)
        gradient[grid.west] -= 2 * operator.k[grid.west] * river_products
        storage_gradient = solution.capacity * np.vdot(adjoint, drawdown[:-1] - current)
        return {"log_k": gradient.reshape(grid.shape), "log_storage": storage_gradient}


class CatchmentModel:
    """Steady flow from four recharge zones to a well and to a leaky river on the east side.

    log k is kriged from 6 x 6 pilot points. The data are 20 heads and the river's total gain.
    """

    PUMPING_RATE = 0.2

    def __init__(self, cells_per_side):
        self.grid = grid = Grid(cells_per_side, cells_per_side)
        self.pilot_positions = (np.indices((6, 6)).reshape(2, -1).T + 0.5) / 6
        self.kriging_weights = np.linalg.solve(
            self.compute_correlations(self.pilot_positions), self.compute_correlations(grid.centres)
        ).T
        zone_index = (grid.centres > 0.5) @ [2, 1]
        self.zone_areas = np.eye(4)[zone_index] * grid.spacing**2
        self.wells = grid.find_cells(make_well_positions(5, 4))
        self.data_positions = np.vstack([grid.centres[self.wells], [np.nan, np.nan]])
        self.parameter_positions = {"k": self.pilot_positions}
        self.pump = make_point_source(grid, (0.43, 0.53))
        self.new_well = make_point_source(grid, (0.78, 0.23))

    def compute_correlations(self, points):
        return np.exp(-np.linalg.norm(self.pilot_positions[:, None] - points, axis=-1) / 0.3)

    def solve(self, k, recharge, river_conductance):
        grid, leakance = self.grid, river_conductance * self.grid.spacing
        diagonal = np.zeros(grid.size)
        diagonal[grid.east] = leakance
        operator = FlowOperator(grid, np.exp(self.kriging_weights @ np.log(k)), diagonal)
        head = operator.solve(self.zone_areas @ recharge - self.PUMPING_RATE * self.pump)
        predicted = np.append(head[self.wells], leakance * head[grid.east].sum())
        return Solution(
            predicted=predicted, operator=operator, head=head, leakance=leakance, pilot_k=k
        )

    def compute_forecasts(self, solution):
        grid, operator, head = self.grid, solution.operator, solution.head
        drawdown = operator.solve(self.new_well)
        fluxes = operator.compute_fluxes(head)
        middle = grid.ny // 2
        return {
            "peak_head": head.max(),
            "pump_head": self.pump @ head,
            "north_river_gain": solution.leakance * head[grid.east[middle:]].sum(),
            "midline_flow": fluxes[(middle - 1) * grid.ny : middle * grid.ny].sum(),
            "peak_flux": np.abs(fluxes).max() / grid.spacing,
            "well_drawdown": self.new_well @ drawdown,
            "well_yield": (self.new_well @ head) / (self.new_well @ drawdown),
            "south_capture_fraction": solution.leakance * drawdown[grid.east[:middle]].sum(),
        }

    def apply_adjoint(self, solution, weights):
        grid, operator, head = self.grid, solution.operator, solution.head
        head_gradient = np.bincount(self.wells, weights[:-1], grid.size)
        head_gradient[grid.east] += solution.leakance * weights[-1]
        adjoint = operator.solve(head_gradient)
        gradient = operator.compute_log_k_gradient(
            -grid.compute_drops(adjoint) * grid.compute_drops(head)
        )
        leakance_gradient = (weights[-1] - adjoint[grid.east]) @ head[grid.east]
        return {
            "k": gradient @ self.kriging_weights / solution.pilot_k,
            "recharge": adjoint @ self.zone_areas,
            "river_conductance": grid.spacing * leakance_gradient,
        }


class TracerModel:
    """Breakthrough of a tracer that enters through the middle third of the west side.

    The data are the concentrations at 12 wells after every second of 8 backward Euler steps, and
    the heads there. A face with the flow q has the dispersive conductance sqrt(q² + d²) / 2, which
    is a differentiable form of upwinding. The forecasts extend 4 steps beyond the data.
    """

    TIME_STEP, STEP_COUNT, FORECAST_STEP_COUNT, DIFFUSION = 0.25, 8, 4, 0.02

    def __init__(self, nx, ny):
        self.grid = grid = Grid(nx, ny)
        self.wells = grid.find_cells(make_well_positions(4, 3, width=0.8 * nx / ny))
        self.data_positions = np.tile(grid.centres[self.wells], (self.STEP_COUNT // 2 + 1, 1))
        self.parameter_positions = {"log_k": grid.centres}
        self.inlet_concentration = 1.0 * (np.abs(grid.axes[1] - 0.5) < 1 / 6)
        self.capacity = grid.spacing**2 / self.TIME_STEP
        self.receptor = grid.find_cells([(0.9 * nx / ny, 0.53)])[0]

    def factorise_transport(self, fluxes, dispersion, outflow):
        """Return the arguments of `dgbtrs` for the matrix of one transport step."""
        grid, ny = self.grid, self.grid.ny
        forward, backward = dispersion + fluxes / 2, dispersion - fluxes / 2
        band = np.zeros((grid.size, 3 * ny + 1))
        band[:, 2 * ny] = self.capacity + grid.sum_faces(forward, backward)
        band[grid.east, 2 * ny] += outflow
        band[grid.lower, 2 * ny + grid.offset] = -forward
        band[grid.upper, 2 * ny - grid.offset] = -backward
        factor, pivots, _ = lapack.dgbtrf(band.T, ny, ny, overwrite_ab=1)
        return {"ab": factor, "kl": ny, "ku": ny, "ipiv": pivots}

    def advance_tracer(self, transport, source, initial, step_count):
        """Return `initial` and the concentrations after each step, as rows."""
        rows = [initial]
        for _ in range(step_count):
            rows.append(lapack.dgbtrs(b=self.capacity * rows[-1] + source, **transport)[0])
        return np.array(rows)

    def solve(self, log_k):
        grid = self.grid
        operator, head = solve_throughflow(grid, log_k)
        fluxes = operator.compute_fluxes(head)
        dispersion = np.sqrt(fluxes**2 + self.DIFFUSION**2) / 2
        outflow = 2 * operator.k[grid.east] * head[grid.east]
        source = np.zeros(grid.size)
        inflow = 2 * operator.k[grid.west] * (1 - head[grid.west])
        source[grid.west] = inflow * self.inlet_concentration
        transport = self.factorise_transport(fluxes, dispersion, outflow)
        tracer = self.advance_tracer(transport, source, np.zeros(grid.size), self.STEP_COUNT)
        return Solution(
            predicted=np.append(tracer[2::2, self.wells], head[self.wells]),
            operator=operator,
            head=head,
            fluxes=fluxes,
            dispersion=dispersion,
            outflow=outflow,
            source=source,
            transport=transport,
            tracer=tracer,
        )

    def compute_forecasts(self, solution):
        grid, outflow = self.grid, solution.outflow
        future = self.advance_tracer(
            solution.transport, solution.source, solution.tracer[-1], self.FORECAST_STEP_COUNT
        )
        final = future[-1]
        outlet = final[grid.east]
        return {
            "outflow": outflow.sum(),
            "receptor_concentration": final[self.receptor],
            "outlet_concentration": outflow @ outlet / outflow.sum(),
            "peak_outlet_concentration": outlet.max(),
            "outlet_plume_position": grid.axes[1] @ outlet / outlet.sum(),
            "discharged_mass": self.TIME_STEP * (future[1:, grid.east] @ outflow).sum(),
            "stored_mass": final.sum() * grid.spacing**2,
            "plume_area": np.mean(final > 0.3),
        }

    def apply_adjoint(self, solution, weights):
        grid, operator, head = self.grid, solution.operator, solution.head
        weights = np.reshape(weights, (-1, len(self.wells)))
        adjoint = np.zeros_like(solution.tracer)
        adjoint[1::2, self.wells] = weights[:-1]
        for step in reversed(range(self.STEP_COUNT)):
            source = adjoint[step] + self.capacity * adjoint[step + 1]
            adjoint[step] = lapack.dgbtrs(b=source, trans=1, **solution.transport)[0]
        adjoint, tracer = adjoint[:-1], solution.tracer[1:]
        lower, upper = tracer.take(grid.lower, axis=1), tracer.take(grid.upper, axis=1)
        slope = solution.fluxes / (4 * solution.dispersion)
        face_tracer = (0.5 + slope) * lower + (0.5 - slope) * upper
        flux_gradient = -(grid.compute_drops(adjoint) * face_tracer).sum(axis=0)
        inflow_gradient = adjoint[:, grid.west].sum(axis=0) * self.inlet_concentration
        outflow_gradient = -(adjoint[:, grid.east] * tracer[:, grid.east]).sum(axis=0)

        gradient = operator.compute_log_k_gradient(flux_gradient * grid.compute_drops(head))
        drop_gradient = flux_gradient * operator.conductance
        head_gradient = grid.sum_faces(drop_gradient, -drop_gradient)
        head_gradient[self.wells] += weights[-1]
        for cells, boundary_head, outward_gradient in (
            (grid.west, 1, -inflow_gradient),
            (grid.east, 0, outflow_gradient),
        ):
            boundary_gradient = 2 * operator.k[cells] * outward_gradient
            head_gradient[cells] += boundary_gradient
            gradient[cells] += boundary_gradient * (head[cells] - boundary_head)
        gradient += apply_throughflow_adjoint(operator, head, head_gradient)
        return {"log_k": gradient.reshape(grid.shape)}
