"""Node sets, element sets and surfaces of an Abaqus model, and their names in the mesh."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from retrodict.errors import InputError
from retrodict.fem.formats.abaqus_elements import FACES
from retrodict.fem.formats.abaqus_keywords import Keyword
from retrodict.fem.formats.abaqus_scopes import ElementTable, Scope, SetKind
from retrodict.fem.formats.parsed import Group, ParsedMesh, concatenate_indices
from retrodict.numerics.arrays import Ints

MAX_SET_ENTRIES = 200_000_000  # copied or scanned, over all sets
MAX_FORWARD_DEPTH = 32  # of a chain of sets that each refer to a later one
NUMERIC_DATA = re.compile(rb"[\d\s,]*+")
NUMBER = re.compile(r"[0-9]{1,15}")
FACE_LABEL = re.compile(r"(?:[SE]|END)([1-6])")
BLOCK_SETS: dict[str, SetKind] = {"NODE": "NSET", "ELEMENT": "ELSET"}
NOUNS = {"NSET": "node", "ELSET": "element"}


class UndefinedSet(InputError):
    """A set refers to a name that has no definition so far."""


@dataclass
class NamedSet:
    """A set or a surface. Its indices are those of the whole model."""

    name: str  # as first spelled
    is_explicit: bool = False  # has a keyword of its own, and is not only named on a block
    members: list[Ints] = field(default_factory=list)  # nodes or elements
    facets: list[Ints] = field(default_factory=list)
    free_elements: list[Ints] = field(default_factory=list)  # whose exterior facets belong to it
    surface_nodes: list[Ints] = field(default_factory=list)
    undefined_member: str | None = None
    unusable_cause: str | None = None


@dataclass
class Namespace:
    """An instance, or with the name "" the top level of the model."""

    name: str
    scope: Scope
    keywords: list[Keyword]
    offsets: dict[SetKind, int]  # of the scope's nodes and elements in the model
    # By NSET, ELSET or SURFACE, and by upper-case name.
    sets: dict[str, dict[str, NamedSet]] = field(default_factory=lambda: defaultdict(dict))
    # The definitions that wait for a later set, by NSET or ELSET and by upper-case name.
    pending_counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def open_set(self, kind: str, name: str) -> NamedSet:
        """Return the set to which a definition of `name` adds."""
        return self.sets[kind].setdefault(name.upper(), NamedSet(name))


class SetResolver:
    """Evaluates the definitions of sets and surfaces, in the order of the file."""

    def __init__(self, namespaces: list[Namespace], elements: ElementTable) -> None:
        self._instances = {space.name.upper(): space for space in namespaces if space.name}
        self._elements = elements
        self._entry_count = 0

    def define_sets(self, space: Namespace) -> None:
        """Fill `space.sets`. A definition that refers to a later set is evaluated last."""
        deferred = []
        for position, keyword in enumerate(space.keywords):
            with keyword.locate_errors():
                if kind := BLOCK_SETS.get(keyword.name):
                    if name := keyword.parameters.get(kind):
                        members = space.scope.defined_indices[position] + space.offsets[kind]
                        space.open_set(kind, name).members.append(members)
                elif keyword.name in NOUNS:
                    try:
                        self._define_set(space, keyword)
                    except UndefinedSet:
                        deferred.append(keyword)
                        space.pending_counts[_get_set_key(keyword)] += 1
        self._define_deferred_sets(space, deferred)
        for keyword in space.keywords:
            if keyword.name == "SURFACE":
                with keyword.locate_errors():
                    self._define_surface(space, keyword)

    def _define_deferred_sets(self, space: Namespace, keywords: list[Keyword]) -> None:
        """Evaluate each of `keywords` once the sets to which it refers are complete."""
        for _ in range(MAX_FORWARD_DEPTH):
            failures = []
            for keyword in keywords:
                with keyword.locate_errors():
                    try:
                        self._define_set(space, keyword)
                        space.pending_counts[_get_set_key(keyword)] -= 1
                    except UndefinedSet as error:
                        failures.append((keyword, error))
            if not failures:
                return
            if len(failures) == len(keywords):
                break
            keywords = [keyword for keyword, _ in failures]
        with failures[0][0].locate_errors():
            raise failures[0][1]

    def _count_entries(self, count: int) -> None:
        """Count `count` more entries, and raise `InputError` beyond `MAX_SET_ENTRIES`."""
        self._entry_count += count
        if self._entry_count > MAX_SET_ENTRIES:
            raise InputError(f"the sets have more than {MAX_SET_ENTRIES:,} entries in all")

    def _define_set(self, space: Namespace, keyword: Keyword) -> None:
        """Add the node or element set of `keyword` to the namespace `space`."""
        kind: SetKind = "NSET" if keyword.name == "NSET" else "ELSET"
        addition = NamedSet(keyword.get_parameter(kind))
        source = space
        if instance_name := keyword.parameters.get("INSTANCE"):
            if instance_name.upper() not in self._instances:
                raise InputError(f"the instance {instance_name!r} is not defined")
            source = self._instances[instance_name.upper()]
        if "GENERATE" in keyword.parameters:
            members = self._generate_members(source, kind, keyword, addition)
        elif all(NUMERIC_DATA.fullmatch(chunk.text) for chunk in keyword.chunks):
            members = self._find_numbers(source, kind, keyword.parse_numbers(int).values, addition)
        else:
            references = [value for row in keyword.split_fields() for value in row]
            members = self._find_references(source, kind, references, addition)
        if kind == "NSET" and (name := keyword.parameters.get("ELSET")):
            elements = self._find_references(source, "ELSET", [name], addition)
            blocks = self._elements.select_elements(elements)
            members = concatenate_indices([members, *(corners.ravel() for *_, corners in blocks)])
        target = space.open_set(kind, addition.name)
        target.is_explicit = True
        target.members.append(members)
        target.undefined_member = target.undefined_member or addition.undefined_member

    def _generate_members(
        self, space: Namespace, kind: SetKind, keyword: Keyword, target: NamedSet
    ) -> Ints:
        """Return the members of the ranges in a GENERATE block, which may span gaps."""
        lines, parts = keyword.parse_numbers(int), []
        for start, length, line_number in zip(*lines[1:], strict=True):
            first, last, step = [*lines.values[start : start + length].tolist(), 1, 1][:3]
            if length not in (2, 3) or first > last or step < 1:
                raise InputError(
                    f"line {line_number} must have a first number, a last one that is no smaller, "
                    "and an optional positive increment"
                )
            self._count_entries(len(space.scope.tag_indices[kind].find_range(first, last, 1)))
            parts.append(space.scope.tag_indices[kind].find_range(first, last, step))
            if not len(parts[-1]):
                target.undefined_member = f"{NOUNS[kind]} {first}"
        return concatenate_indices(parts) + space.offsets[kind]

    def _find_numbers(self, space: Namespace, kind: SetKind, tags: Ints, target: NamedSet) -> Ints:
        """Return the model indices of `tags`, and record an undefined one in `target`."""
        self._count_entries(len(tags))
        indices = space.scope.tag_indices[kind].find_indices(tags)
        if (indices < 0).any():
            target.undefined_member = f"{NOUNS[kind]} {tags[indices < 0][0]}"
        return indices[indices >= 0] + space.offsets[kind]

    def _find_references(
        self, space: Namespace, kind: SetKind, references: list[str], target: NamedSet
    ) -> Ints:
        """Return the members of numbers and of set names, each with an optional `instance.`."""
        parts, numbers = [], defaultdict(list)
        for reference in references:
            source, key = self._split_reference(space, kind, reference.upper())
            if NUMBER.fullmatch(key):
                numbers[source.name.upper()].append(int(key))
            elif (named_set := source.sets[kind].get(key)) and (
                not source.pending_counts[kind, key] or key == target.name.upper()
            ):
                self._count_entries(sum(map(len, named_set.members)))
                if len(named_set.members) > 1:
                    named_set.members = [np.unique(np.concatenate(named_set.members))]
                parts += named_set.members
                target.undefined_member = target.undefined_member or named_set.undefined_member
            else:
                raise UndefinedSet(f"the {NOUNS[kind]} set {reference!r:.100} is not defined")
        for name, tags in numbers.items():
            source = self._instances.get(name, space)
            parts.append(self._find_numbers(source, kind, np.array(tags), target))
        return np.unique(concatenate_indices(parts))

    def _split_reference(self, space: Namespace, kind: SetKind, key: str) -> tuple[Namespace, str]:
        """Return the namespace and the local name for `key`, as in `assembly.instance.name`."""
        if key not in space.sets[kind]:
            segments = key.split(".", 4)
            for start in (0, 1):
                for stop in range(start + 1, len(segments)):
                    if instance := self._instances.get(".".join(segments[start:stop])):
                        return instance, ".".join(segments[stop:])
        return space, key

    def _define_surface(self, space: Namespace, keyword: Keyword) -> None:
        """Add the surface of `keyword` to the namespace `space`."""
        surface = space.open_set("SURFACE", keyword.get_parameter("NAME"))
        surface_type = keyword.parameters.get("TYPE", "ELEMENT").upper()
        if surface_type not in ("ELEMENT", "NODE") or {"COMBINE", "CROP"} & set(keyword.parameters):
            surface.unusable_cause = "it is an analytical, combined or cropped surface"
            return
        references_by_label = defaultdict(list)
        for reference, *labels in keyword.split_fields():
            label = labels[0].upper() if labels and surface_type == "ELEMENT" else ""
            references_by_label[label].append(reference)
        for label, references in references_by_label.items():
            if surface_type == "NODE":
                nodes = self._find_references(space, "NSET", references, surface)
                surface.surface_nodes.append(nodes)
            else:
                elements = self._find_references(space, "ELSET", references, surface)
                self._add_faces(surface, elements, label)

    def _add_faces(self, surface: NamedSet, elements: Ints, label: str) -> None:
        """Add to `surface` the faces of `elements` that `label` names."""
        if label in ("SPOS", "SNEG", "SN", "SP"):  # a side of a shell is the element itself
            surface.members.append(elements)
        elif not label:
            surface.free_elements.append(elements)
        elif match := FACE_LABEL.fullmatch(label):
            for element_type, indices, corners in self._elements.select_elements(elements):
                shape, face_index = element_type.shape, int(match[1]) - 1
                if shape not in FACES:  # reported later, as a kind of cell that is not supported
                    continue
                if element_type.is_shell and label.startswith("S"):
                    face_index -= 2  # in CalculiX, S1 and S2 are the sides, and S3 is Abaqus's E1
                if face_index >= len(FACES[shape]):
                    raise InputError(f"a {shape.name} has no face {label}")
                if face_index < 0:
                    surface.members.append(indices)
                else:
                    surface.facets.append(corners[:, FACES[shape][face_index]])
        else:
            surface.unusable_cause = f"the face label {label:.20} is not supported"


def _get_set_key(keyword: Keyword) -> tuple[str, str]:
    """Return the kind and the upper-case name of the set that an *NSET or *ELSET defines."""
    return keyword.name, keyword.get_parameter(keyword.name).upper()


def export_sets(namespaces: list[Namespace], mesh: ParsedMesh) -> list[str]:
    """Add the sets and surfaces of `namespaces` to `mesh`, and return the names that it omits."""
    node_sets: dict[str, list[Ints]] = defaultdict(list)
    node_surfaces: dict[str, list[Ints]] = defaultdict(list)
    omitted_names = []
    for kind in ("NSET", "ELSET", "SURFACE"):
        for name, named_set in _list_public_names(namespaces, kind):
            parts = named_set.members + named_set.facets + named_set.free_elements
            is_empty = not any(map(len, parts + named_set.surface_nodes))
            cause = f"it lists {named_set.undefined_member}, which is not defined"
            if named_set.undefined_member and not is_empty:
                raise InputError(f"the set {name!r} is incomplete: {cause}")
            if named_set.undefined_member:
                omitted_names.append(name)
                mesh.unusable_names[name] = cause
            elif named_set.unusable_cause or is_empty:
                mesh.unusable_names[name] = named_set.unusable_cause or "it is empty"
            elif kind == "NSET":
                node_sets[name] += named_set.members
            else:
                mesh.groups += [Group(name, members) for members in named_set.members]
                if named_set.surface_nodes:
                    node_surfaces[name] += named_set.surface_nodes
                if named_set.facets:
                    mesh.surfaces.setdefault(name, []).extend(named_set.facets)
                mesh.free_surfaces += [Group(name, members) for members in named_set.free_elements]
    mesh.node_sets = {name: np.concatenate(parts) for name, parts in node_sets.items()}
    for name, parts in node_surfaces.items():
        nodes = np.concatenate(parts)
        if np.setxor1d(nodes, mesh.node_sets.get(name, nodes)).size:
            mesh.node_sets[f"{name}:nodes"] = mesh.node_sets[name]
        mesh.node_sets[name] = nodes
    return omitted_names


def _list_public_names(namespaces: list[Namespace], kind: str) -> list[tuple[str, NamedSet]]:
    """Return each set under its own name and, if others share that, also as `instance.name`.

    A shared name is the top level's set if there is one, and else the union of the instances'.
    """
    counts = Counter(key for space in namespaces for key in space.sets[kind])
    top_level = {key for space in namespaces if not space.name for key in space.sets[kind]}
    spellings: dict[str, str] = {}
    entries = []
    for space in namespaces:
        for key, named_set in space.sets[kind].items():
            if not space.name:
                entries.append((named_set.name, named_set))
                continue
            if key not in top_level:
                entries.append((spellings.setdefault(key, named_set.name), named_set))
            if counts[key] > 1:
                entries.append((f"{space.name}.{named_set.name}", named_set))
    return sorted(entries, key=lambda entry: not entry[1].is_explicit)
