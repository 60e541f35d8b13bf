"""The plotting methods of a result. Matplotlib is imported at the first call."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from retrodict.errors import convert_errors

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

Names = str | Iterable[str] | None
Selection = Mapping[str, Any] | None
DEFAULT_MAX_PANELS, DEFAULT_MAX_RESIDUAL_PANELS = 24, 12


class PlotMethods(ABC):
    """Figures of the groups and the `summary` that a subclass provides."""

    summary: dict[str, Any]

    @abstractmethod
    def _pack_groups(self) -> dict[str, "xr.Dataset"]:
        """Return the datasets as `posterior.nc` holds them, by name."""

    def _mark_untrusted(self, figure: "Figure") -> "Figure":
        """Return `figure`, with a warning underneath unless the result is trusted."""
        if not self.summary["trusted"]:
            from retrodict.results.plots.figures import add_note

            add_note(figure, "This result is NOT TRUSTED.")
        return figure

    @convert_errors
    def plot_marginals(self, names: Names = None, *, prior: bool = True) -> "Figure":
        """Return a histogram of each parameter or entry, such as "k[2]", over its prior."""
        from retrodict.results.plots.parameters import plot_marginals

        return self._mark_untrusted(plot_marginals(self._pack_groups(), self.summary, names, prior))

    @convert_errors
    def plot_pairs(self, names: Names = None) -> "Figure":
        """Return a scatter plot of the draws for each pair of parameters or entries."""
        from retrodict.results.plots.parameters import plot_pairs

        return self._mark_untrusted(plot_pairs(self._pack_groups(), self.summary, names))

    @convert_errors
    def plot_trace(self, names: Names = None) -> "Figure":
        """Return the chains and the autocorrelation of each parameter or entry."""
        from retrodict.results.plots.parameters import plot_trace

        return self._mark_untrusted(plot_trace(self._pack_groups(), self.summary, names))

    @convert_errors
    def plot_vector(
        self,
        names: Names = None,
        *,
        select: Selection = None,
        x: str | None = None,
        max_panels: int = DEFAULT_MAX_PANELS,
    ) -> "Figure":
        """Return the credible intervals of all entries of the parameters that are arrays."""
        from retrodict.results.plots.arrays import plot_vector

        return self._mark_untrusted(plot_vector(self._pack_groups(), names, select, x, max_panels))

    @convert_errors
    def plot_fit(
        self,
        names: Names = None,
        *,
        select: Selection = None,
        x: str | None = None,
        residuals: bool = False,
        max_panels: int = DEFAULT_MAX_PANELS,
    ) -> "Figure":
        """Return the data against the predictions, with a panel for each data set and series.

        `select` maps a coordinate to the labels to keep, and `x` names the horizontal axis.
        """
        from retrodict.results.plots.fit import plot_fit

        return self._mark_untrusted(
            plot_fit(self._pack_groups(), names, select, x, residuals, max_panels)
        )

    @convert_errors
    def plot_residuals(
        self,
        names: Names = None,
        *,
        select: Selection = None,
        x: str | None = None,
        max_panels: int = DEFAULT_MAX_RESIDUAL_PANELS,
    ) -> "Figure":
        """Return the residuals in units of the noise; as an image, if they exceed `max_panels`."""
        from retrodict.results.plots.residuals import plot_residuals

        return self._mark_untrusted(
            plot_residuals(self._pack_groups(), names, select, x, max_panels)
        )

    @convert_errors
    def plot_forecast(
        self,
        names: Names = None,
        *,
        select: Selection = None,
        x: str | None = None,
        max_panels: int = DEFAULT_MAX_PANELS,
    ) -> "Figure":
        """Return each forecast as a histogram, as bands along its axis, or as maps."""
        from retrodict.results.plots.arrays import plot_forecast

        return self._mark_untrusted(
            plot_forecast(self._pack_groups(), names, select, x, max_panels)
        )

    @convert_errors
    def plot_field(
        self, names: Names = None, *, show: str = "moments", section: Selection = None
    ) -> "Figure":
        """Return maps or profiles of the fields: their "moments", "samples" or "directions".

        `section`, such as {"z": 0.5}, is the plane that is drawn of a field in three dimensions.
        """
        from retrodict.results.plots.fields import plot_field

        return self._mark_untrusted(plot_field(self._pack_groups(), names, show, section))

    @convert_errors
    def plot_state(self, names: Names = None, *, section: Selection = None) -> "Figure":
        """Return the mean and the standard deviation of the solution of a model's equations."""
        from retrodict.results.plots.state import plot_state

        return self._mark_untrusted(plot_state(self._pack_groups(), names, section))

    @convert_errors
    def plot_spectrum(self) -> "Figure":
        """Return the eigenvalues of the directions that the data inform."""
        from retrodict.results.plots.fields import plot_spectrum

        return self._mark_untrusted(plot_spectrum(self._pack_groups()))

    @convert_errors
    def _repr_html_(self) -> str:
        """Return the verdict, the estimates and the main figures, for a notebook."""
        from retrodict.results.report import render_notebook_display

        return render_notebook_display(self._pack_groups(), self.summary)
