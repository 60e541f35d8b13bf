"""`Sensor`, and the observation function that reads several of them."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.fvm.definitions import Definition, build_definition, merge_signatures
from retrodict.fvm.law import BalanceLaw
from retrodict.fvm.terms import build_python_signature, build_selections
from retrodict.models.axes import Axes, Dimension, OutputDescription
from retrodict.models.pde.synchronous_observation import SynchronousObservation
from retrodict.numerics.arrays import Array, Floats, Ints, validate_finite
from retrodict.numerics.linear import Operator


@dataclass(frozen=True, eq=False)
class Sensor:
    """Readings of `quantity`: the name of an unknown or a property, or a function of those.

    points, cells: read the cell at each point; or cells, by index or by mask. By default all
        cells, in the grid's shape.
    times: when it is read, which adds a leading axis. By default the model's `times`.
    interpolate: interpolate multilinearly between the cells' centres to `points`.
    integrate: give one number, the sum of `quantity` times volume over the cells.
    """

    quantity: str | Callable[..., Any]
    _: KW_ONLY
    points: Any = None
    cells: Any = None
    times: Any = None
    interpolate: bool = False
    integrate: bool = False


class _Reading(NamedTuple):
    """A `Sensor` on a grid: `weights` times its `quantity` in the cells, at `times`."""

    label: str
    quantity: Definition
    weights: Operator  # (values, cells)
    point_shape: tuple[int, ...]
    times: Floats | None  # None in a steady model

    @property
    def shape(self) -> tuple[int, ...]:
        return (() if self.times is None else self.times.shape) + self.point_shape


def _build_reading(
    sensor: Any, label: str, law: BalanceLaw, default_times: Any, is_transient: bool
) -> _Reading:
    """Return the user's `sensor`, called `label`, on the grid of `law`."""
    if not isinstance(sensor, Sensor):
        raise InputError(f"{label} must be an rd.fvm.Sensor, not {sensor!r:.80}.")
    grid, quantity = law.grid, sensor.quantity
    if not (callable(quantity) or (isinstance(quantity, str) and quantity in law.quantity_names)):
        names = law.unknowns + law.properties.names
        raise InputError(
            f"{label} reads {quantity!r:.80}, but the unknowns and properties are "
            f"{format_names(names)}.{format_suggestion(quantity, names)}"
        )
    cells = grid.select_cells(sensor.points, sensor.cells, label)
    is_whole_grid = sensor.points is None and sensor.cells is None
    weights = sp.eye_array(grid.cell_count, format="csr")[cells]
    shape = grid.shape if is_whole_grid else cells.shape
    if sensor.interpolate:
        if sensor.points is None or sensor.integrate:
            raise InputError(f"{label} can interpolate only to points=, and not with integrate.")
        weights = grid.build_interpolation(sensor.points)
    if sensor.integrate:
        weights, shape = sp.csr_array((grid.volumes[cells] @ weights)[None]), ()
    times = default_times if sensor.times is None else sensor.times
    if (times is not None) != is_transient:
        raise InputError(
            f"{label} needs times=, or else the model does."
            if is_transient
            else f"{label} has times, but the model is steady: give time=rd.Time(...)."
        )
    if is_transient and (times := validate_finite(times, f"The times of {label}")).ndim > 1:
        raise InputError(f"The times of {label} must be one list, not of shape {times.shape}.")
    return _Reading(label, build_definition(quantity, (), label), weights, shape, times)


class SensorObservation:
    """The readings of `sensors`, from the linear `outputs` of the state at `times`.

    `sensors` is one `Sensor`, which gives an array, or a dictionary, which gives a dictionary.
    """

    __name__ = "sensors"
    observation_class = SynchronousObservation

    def __init__(self, law: BalanceLaw, sensors: Any, times: Any, is_transient: bool) -> None:
        self._law, self.sensors, self.default_times = law, sensors, times
        self._is_keyed = isinstance(sensors, Mapping)
        if not (entries := sensors if self._is_keyed else {None: sensors}):
            raise InputError("sensors is empty.")
        self._readings = {
            key: _build_reading(
                sensor,
                f"sensors[{key!r}]" if self._is_keyed else "sensors",
                law,
                times,
                is_transient,
            )
            for key, sensor in entries.items()
        }
        readings = list(self._readings.values())
        self._cells = np.unique(np.concatenate([item.weights.indices for item in readings]))
        self.outputs = sp.vstack(build_selections(law, self._cells), "csr")
        times = [reading.times for reading in readings if reading.times is not None]
        self.times = np.unique(np.hstack(times)) if is_transient else None
        self._arguments = merge_signatures(item.quantity.signature for item in readings)
        self.parameters = law.find_context(self._arguments)
        self.__signature__ = build_python_signature(self.parameters, "_outputs")
        self.fingerprint = "".join(item.quantity.fingerprint for item in readings)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sensor's readings, or that of the flat readings of a dictionary."""
        shapes = [reading.shape for reading in self._readings.values()]
        return (sum(map(prod, shapes)),) if self._is_keyed else shapes[0]

    def describe_outputs(self) -> OutputDescription:
        """Return the axes of one sensor's readings over time and points, or no description."""
        reading = next(iter(self._readings.values()))
        if self._is_keyed or reading.times is None or reading.times.ndim != 1:
            return OutputDescription()
        is_list = len(reading.point_shape) == 1
        axes = Axes(tuple(Dimension(n, "sensor" if is_list else None) for n in reading.point_shape))
        return OutputDescription(
            axes.prepend_dimension(Dimension(len(reading.times), "time", reading.times))
        )

    def unflatten_readings(self, flat: Array) -> Any:
        """Return the `flat` readings as an array of their shape, or a dictionary of those."""
        values, start = {}, 0
        for key, reading in self._readings.items():
            end = start + prod(reading.shape)
            values[key], start = flat[start:end].reshape(reading.shape), end
        return values if self._is_keyed else values[None]

    def _evaluate_cell(self, u: Array, cell: Array, context: Mapping[str, Any]) -> Array:
        """Return each sensor's quantity in `cell`, whose unknowns are `u`."""
        inputs = {**context, **self._law.evaluate_cell(self._arguments.names, u, cell, context)}
        values = []
        for reading in self._readings.values():
            value = reading.quantity.evaluate_point(inputs, cell)
            if [np.size(leaf) for leaf in jax.tree.leaves(value)] != [1]:
                raise InputError(
                    f"{reading.label} must read one number in a cell. Give it a function that "
                    "selects one."
                )
            values.append(jnp.asarray(value, float).reshape(()))
        return jnp.stack(values)

    def __call__(self, y: Array, /, **parameters: Any) -> Any:
        states = y.reshape(-1, len(self._law.unknowns), len(self._cells)).transpose(0, 2, 1)
        weights = [reading.weights.tocoo() for reading in self._readings.values()]
        # A sample is one cell at one time, and is evaluated only if a sensor reads it.
        samples = [
            len(self._cells) * self._find_rows(reading)
            + np.searchsorted(self._cells, entries.col)[:, None]
            for reading, entries in zip(self._readings.values(), weights, strict=True)
        ]
        used = np.unique(np.concatenate(samples, axis=None))
        quantities = jax.vmap(lambda u, cell: self._evaluate_cell(u, cell, parameters))(
            states.reshape(-1, states.shape[-1])[used], self._cells[used % len(self._cells)]
        )
        values = {}
        for k, (key, reading) in enumerate(self._readings.items()):
            products = weights[k].data[:, None] * quantities[np.searchsorted(used, samples[k]), k]
            sums = jax.ops.segment_sum(products, weights[k].row, weights[k].shape[0])
            values[key] = sums.T.reshape(reading.shape)
        return values if self._is_keyed else values[None]

    def _find_rows(self, reading: _Reading) -> Ints:
        """Return the indices of the times of `reading` among those of all sensors."""
        if reading.times is None or self.times is None:
            return np.zeros(1, np.intp)
        return np.searchsorted(self.times, reading.times.ravel())
