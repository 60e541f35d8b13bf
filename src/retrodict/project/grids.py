"""A grid of cells as a project writes it."""

from typing import Any

from retrodict.probability.grid import WIDTH_NAMES, Grid
from retrodict.project.array_files import Shape, read_array_value
from retrodict.project.sections import NUMBER, Section

GRID_KEYS: dict[str, tuple[type, ...]] = {
    "shape": (int, list),
    **dict.fromkeys(("spacing", "origin", *WIDTH_NAMES), (*NUMBER, list)),
    "rotation": NUMBER,
    "first_row": (str,),
}


def list_array_shapes(grid: Grid) -> list[Shape]:
    """Return the shapes that an array file may have on `grid`: its own, or that of one layer."""
    return [grid.shape, *[grid.shape[1:]] * (len(grid.shape) == 3)]


def read_grid(section: Section) -> Grid:
    """Return the grid whose arguments are the keys of `section`."""
    section.validate_keys(*GRID_KEYS, "active")
    arguments: dict[str, Any] = {}
    for key in [key for key in GRID_KEYS if key in section]:
        if key in WIDTH_NAMES and isinstance(section.items[key], dict):
            arguments[key] = read_array_value(section, key).reshape(-1)
        else:
            arguments[key] = section.get_value(key, *GRID_KEYS[key])
    with section.locate_errors():
        grid = Grid(**arguments)
        if "active" not in section:
            return grid
        active = read_array_value(section, "active", list, shapes=list_array_shapes(grid))
        return Grid(**arguments, active=active)


def read_grids(section: Section) -> dict[str, Grid]:
    """Return the grid of each table in the `[grids]` table `section`."""
    advice = "Name each grid, as in [grids.model]."
    return {name: read_grid(section.get_section(name, advice=advice)) for name in section.items}
