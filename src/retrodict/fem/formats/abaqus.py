"""Abaqus and CalculiX input files: parts, and their instances in an assembly."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from retrodict.errors import InputError, format_names
from retrodict.fem.formats.abaqus_coordinates import read_placement
from retrodict.fem.formats.abaqus_keywords import Keyword, read_keywords
from retrodict.fem.formats.abaqus_scopes import ElementTable, Scope, SetKind, build_scope
from retrodict.fem.formats.abaqus_sets import Namespace, SetResolver, export_sets
from retrodict.fem.formats.parsed import ElementBlock, ParsedMesh

MAX_INSTANCED_ENTRIES = 100_000_000  # nodes and elements, over all instances
MAX_INSTANCED_KEYWORDS = 1_000_000
MESH_KEYWORDS = {"NODE", "ELEMENT", "NSET", "ELSET", "SURFACE", "SYSTEM"}
COUPLING_KEYWORDS = {"TIE", "CONTACT", "CONTACTPAIR", "EQUATION", "MPC"}
UNSUPPORTED_KEYWORDS = {  # each creates or moves nodes or elements
    *("NGEN", "NFILL", "NCOPY", "NMAP", "ELGEN", "ELCOPY", "IMPORT", "IMPERFECTION"),
    *("SYMMETRICMODELGENERATION", "PARAMETERSHAPEVARIATION"),
}


@dataclass
class _Definition:
    """A *PART or an *INSTANCE, with the mesh keywords inside it."""

    name: str
    header: Keyword
    keywords: list[Keyword] = field(default_factory=list)


@dataclass
class _Model:
    parts: dict[str, _Definition] = field(default_factory=dict)  # by upper-case name
    instances: dict[str, _Definition] = field(default_factory=dict)
    keywords: list[Keyword] = field(default_factory=list)  # of the assembly and the top level


def read_abaqus(path: Path, data: bytes) -> ParsedMesh:
    """Return the mesh in `data`, the contents of `path`. Instances keep the order of the file."""
    keywords = read_keywords(path, data)
    model = _split_definitions(keywords)
    namespaces, points, blocks = [], [], []
    offsets: dict[SetKind, int] = {"NSET": 0, "ELSET": 0}
    for name, scope, scope_keywords, header in _list_scopes(model):
        namespaces.append(Namespace(name, scope, scope_keywords, dict(offsets)))
        if header is None:
            points.append(scope.points)
        else:
            with header.locate_errors():
                points.append(read_placement(header).transform_points(scope.points))
        blocks += [ElementBlock(shape, rows + offsets["NSET"]) for shape, rows in scope.blocks]
        offsets["NSET"] += len(scope.points)
        offsets["ELSET"] += scope.element_count
    mesh = ParsedMesh(np.vstack(points), blocks)
    if not model.parts:
        _detect_truncation(path, data, keywords, namespaces[-1].scope)
    mesh.coupling_keyword = next(
        (keyword.format_location() for keyword in keywords if keyword.name in COUPLING_KEYWORDS),
        None,
    )
    element_types = [kind for space in namespaces for kind in space.scope.element_types]

    # A file with neither parts nor sections is a mesher's export, which may have stray lines.
    if model.parts or any(keyword.name.endswith("SECTION") for keyword in keywords):
        is_rigid = [element_type.is_rigid for element_type in element_types]
        mesh.is_structural = ~np.repeat(np.array(is_rigid, bool), [len(b.corners) for b in blocks])
    resolver = SetResolver(namespaces, ElementTable(blocks, element_types))
    for space in namespaces:
        resolver.define_sets(space)
    if omitted_names := export_sets(namespaces, mesh):
        warnings.warn(
            f"The sets {format_names(omitted_names)} of {path} are omitted, because the "
            "file defines none of their members.",
            stacklevel=2,
        )
    return mesh


def _detect_truncation(path: Path, data: bytes, keywords: list[Keyword], scope: Scope) -> None:
    """Refuse or warn of the signs of truncation in a file without parts, which has no *END."""
    if not keywords or (last := keywords[-1]).name not in MESH_KEYWORDS:
        return
    if not last.chunks and not data.endswith((b"\n", b"\r")):
        raise InputError(f"{last.format_location()} has no data, so the file is truncated")
    # Meshers list construction points, such as the centre of a circle, before the other nodes.
    if last.name == "ELEMENT" and (scope.unused_nodes >= len(scope.points) // 2).any():
        warnings.warn(
            f"{path} may be truncated: it ends in an *ELEMENT block, and no element refers to "
            f"{len(scope.unused_nodes)} of its {len(scope.points)} nodes.",
            stacklevel=2,
        )


def _split_definitions(keywords: list[Keyword]) -> _Model:
    """Return the mesh keywords of each part, of each instance and of the top level."""
    model = _Model()
    open_headers: list[Keyword] = []
    target = model.keywords
    for keyword in keywords:
        with keyword.locate_errors():
            if keyword.name in UNSUPPORTED_KEYWORDS:
                raise InputError(
                    "this keyword changes the geometry, and is not supported. Export the mesh with "
                    "every node and element listed"
                )
            if keyword.name in ("PART", "INSTANCE", "ASSEMBLY"):
                if target is not model.keywords:
                    raise InputError(f"the *{open_headers[-1].name} before it has no *END")
                open_headers.append(keyword)
                if keyword.name != "ASSEMBLY":
                    target = _add_definition(model, keyword).keywords
            elif keyword.name in ("ENDPART", "ENDINSTANCE", "ENDASSEMBLY"):
                if open_headers and f"END{(name := open_headers.pop().name)}" != keyword.name:
                    raise InputError(f"the *{name} before it has no *END")
                target = model.keywords
            elif keyword.name in MESH_KEYWORDS:
                target.append(keyword)
    if open_headers:
        with open_headers[-1].locate_errors():
            raise InputError(f"it has no *END {open_headers[-1].name}, so the file is truncated")
    return model


def _add_definition(model: _Model, header: Keyword) -> _Definition:
    """Return a new, empty part or instance for `header`, after adding it to `model`."""
    if {"LIBRARY", "INSTANCE"} & set(header.parameters):
        raise InputError("an instance that is imported from another analysis is not supported")
    definitions = model.parts if header.name == "PART" else model.instances
    name = header.get_parameter("NAME")
    if name.upper() in definitions:
        raise InputError(f"the name {name!r} is defined twice")
    return definitions.setdefault(name.upper(), _Definition(name, header))


def _list_scopes(model: _Model) -> list[tuple[str, Scope, list[Keyword], Keyword | None]]:
    """Return the name, scope, keywords and placement of each instance, and of the top level.

    Without any instance, each part is placed once, at its own coordinates.
    """
    scopes: list[tuple[str, Scope, list[Keyword], Keyword | None]] = []
    part_scopes = {key: build_scope(part.keywords) for key, part in model.parts.items()}
    unused_parts = {key: part for key, part in model.parts.items() if part_scopes[key].blocks}
    entry_count = keyword_count = 0
    for instance in model.instances.values():
        with instance.header.locate_errors():
            key = instance.header.get_parameter("PART").upper()
            if key not in model.parts:
                raise InputError(f"the part {instance.header.parameters['PART']!r} is not defined")
        unused_parts.pop(key, None)
        keywords = model.parts[key].keywords + instance.keywords
        has_own_mesh = any(keyword.name in ("NODE", "ELEMENT") for keyword in instance.keywords)
        scope = build_scope(keywords) if has_own_mesh else part_scopes[key]
        entry_count += len(scope.points) + scope.element_count
        keyword_count += len(keywords)
        if entry_count > MAX_INSTANCED_ENTRIES or keyword_count > MAX_INSTANCED_KEYWORDS:
            raise InputError(
                f"the instances have more than {MAX_INSTANCED_ENTRIES:,} nodes and elements, or "
                f"{MAX_INSTANCED_KEYWORDS:,} keywords"
            )
        scopes.append((instance.name, scope, keywords, instance.header))
    if not model.instances:
        scopes = [(p.name, part_scopes[key], p.keywords, None) for key, p in model.parts.items()]
    elif unused_parts:
        names = format_names(part.name for part in unused_parts.values())
        warnings.warn(f"The parts {names} are omitted: they have no *INSTANCE.", stacklevel=2)
    return [*scopes, ("", build_scope(model.keywords), model.keywords, None)]
