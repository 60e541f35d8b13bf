"""Finite-volume models as residual forms, steady and in time."""

from copy import copy
from dataclasses import replace
from typing import Any, Self

from retrodict.errors import InputError, convert_errors
from retrodict.fvm.definitions import merge_signatures
from retrodict.fvm.law import BalanceLaw
from retrodict.fvm.sensors import SensorObservation
from retrodict.fvm.system import CompiledSystem
from retrodict.fvm.terms import build_terms
from retrodict.models.axes import OutputDescription
from retrodict.models.base import Capability, check_shape
from retrodict.models.layout import Layout
from retrodict.models.pde.continuation import BalanceEquations
from retrodict.models.pde.refinement import MeshRefiner
from retrodict.models.pde.residual import ResidualModel
from retrodict.models.pde.unsteady.conserved import ConservedEvolution
from retrodict.models.pde.unsteady.grid import BackwardEulerTime, Time
from retrodict.models.pde.unsteady.model import UnsteadyModel
from retrodict.numerics.arrays import Floats
from retrodict.numerics.synchronous import ExportedCode


class _SystemCache:
    """The compiled systems of `law`, which a model's copies share. A pickle holds their code."""

    def __init__(self, law: BalanceLaw, code: dict[Layout, list[ExportedCode]]) -> None:
        self._law, self._code = law, code
        self._systems: dict[Layout, CompiledSystem] = {}

    def get_system(self, layout: Layout) -> CompiledSystem:
        """Return the system for `layout`, whose code serves any order of its parameters."""
        key = replace(layout, items=tuple(sorted(layout.items)))
        if key not in self._systems:
            self._systems[key] = CompiledSystem(self._law, key, self._code.get(key, ()))
        return self._systems[key].reorder_parameters(layout)

    def __reduce__(self) -> tuple[Any, ...]:
        code = {key: system.export_code() for key, system in self._systems.items()}
        return _SystemCache, (self._law, self._code | code)


class VolumeModel(ResidualModel):
    """A finite-volume model, from `rd.fvm.build_model`.

    A call returns the readings of its sensors. Its state holds one unknown after another, each
    with a value for every cell.
    """

    mesh_refiner = MeshRefiner(None, "a finite-volume grid is not refined automatically")

    def __init__(self, law: BalanceLaw, observation: SensorObservation, **arguments: Any) -> None:
        self.law, self.grid = law, law.grid
        self._observation, self._systems = observation, _SystemCache(law, {})
        if law.limiter:
            self.capabilities |= {Capability.NON_SMOOTH}
        if not (terms := build_terms(law, self.is_transient)):
            raise InputError("A steady model needs a connection, a fixed boundary or a source.")
        count = law.grid.cell_count
        super().__init__(
            terms=terms,
            outputs=observation.outputs,
            observe=observation,
            fields={name: slice(k * count, (k + 1) * count) for k, name in enumerate(law.unknowns)},
            **arguments,
        )
        self.steady_guesses: tuple[Floats, ...] = (self.form.initial,)
        if law.storage:  # which a steady model has no term for
            storage_parameters = law.find_context(law.storage.signature)
            self._signature = merge_signatures([self._signature, storage_parameters])

    @property
    def _has_own_observation(self) -> bool:
        """Whether the outputs are still those of the sensors. A composite model replaces them."""
        return self.form.observe is self._observation

    def check_parameters(self, layout: Layout) -> None:
        super().check_parameters(layout)
        self.law.check_fields(layout)

    def check_data(self, shape: tuple[int, ...]) -> None:
        if self._has_own_observation:
            check_shape(self._observation.shape, shape)

    def describe_outputs(self) -> OutputDescription:
        if self._has_own_observation:
            return self._observation.describe_outputs()
        return OutputDescription()

    def _build_equations(self, layout: Layout) -> Any:
        if self.law.storage is None:
            return super()._build_equations(layout)
        return BalanceEquations(self.form, self._systems.get_system(layout), self.steady_guesses)

    @convert_errors
    def __call__(self, /, **parameters: Any) -> Any:
        flat = super().__call__(**parameters)
        return self._observation.unflatten_readings(flat) if self._has_own_observation else flat

    def _with_sensors(self, sensors: Any, times: Any) -> Self:
        """Return a copy with other `sensors` and default `times`. None keeps the present ones."""
        model, present = copy(self), self._observation
        model._observation = observation = SensorObservation(
            self.law,
            present.sensors if sensors is None else sensors,
            present.default_times if times is None else times,
            self.is_transient,
        )
        model.form = self.form._replace(outputs=observation.outputs, observe=observation)
        model._signature = merge_signatures([self._signature, observation.parameters])
        return model

    @convert_errors
    def observing(self, outputs: Any = None, *, times: Any = None, time: Any = None) -> Self:
        """Return the same equations with the sensors `outputs`, other `times` or another `time`."""
        if time is not None:
            raise InputError("A steady model cannot be given a time: pass it to build_model.")
        return self._with_sensors(outputs, times)

    def _solve_steady(self, parameters: dict[str, Any]) -> Floats:
        """Return the steady state at `parameters`."""
        return self.state(**parameters)

    @convert_errors
    def with_warm_start(self, /, **parameters: Any) -> Self:
        """Return a copy that seeks every steady state from the one at `parameters`.

        If that fails, it starts from `initial`. No solve depends on an earlier one.
        """
        if self.law.storage is None:
            raise InputError("with_warm_start needs a model with storage=.")
        model = copy(self)
        model.steady_guesses = self._solve_steady(parameters), self.steady_guesses[-1]
        return model


class TransientVolumeModel(VolumeModel, UnsteadyModel):
    """A `VolumeModel` in time, whose steps have `order` 1 or 2.

    With `from_steady`, the state `initial` is where the search for the steady state starts.
    """

    def __init__(
        self,
        law: BalanceLaw,
        observation: SensorObservation,
        *,
        time: Time,
        initial: Any,
        from_steady: bool,
        order: int,
        step_tolerance: float | None,
    ) -> None:
        self._order, self.step_tolerance = order, step_tolerance
        super().__init__(law, observation, time=time, times=observation.times, initial=initial)
        self.from_steady = from_steady

    def _set_observation_times(self, time: Time, times: Any) -> None:
        is_converted = self._order == 1 and isinstance(time, Time)
        super()._set_observation_times(
            BackwardEulerTime.from_grid(time) if is_converted else time, times
        )

    def _build_equations(self, layout: Layout) -> Any:
        return ConservedEvolution(self, layout, self._systems.get_system(layout))

    @convert_errors
    def observing(self, outputs: Any = None, *, times: Any = None, time: Any = None) -> Self:
        model = self._with_sensors(outputs, times)
        vars(model).pop("transposed_outputs", None)
        model._set_observation_times(time or self.time, model._observation.times)
        return model

    def _solve_steady(self, parameters: dict[str, Any]) -> Floats:
        if not self.from_steady:
            raise InputError("with_warm_start needs a steady model, or one with from_steady=True.")
        return self.states(self.time.start, **parameters)[0]
