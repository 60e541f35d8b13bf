"""Entities, nodes and elements of MSH 4.0, 4.1 and 4.2, whose groups belong to entities."""

from itertools import product
from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.fem.formats.gmsh_elements import TaggedBlock, get_element_type
from retrodict.fem.formats.gmsh_sections import (
    Encoding,
    NumberStream,
    NumberType,
    Section,
    open_stream,
    read_integer,
    read_list,
)
from retrodict.fem.formats.parsed import concatenate_indices
from retrodict.numerics.arrays import Floats, Ints


class Entity(NamedTuple):
    model_tag: int  # its own tag, or for a partition's entity that of its parent
    physical_tags: list[int]
    partitions: tuple[int, ...] = ()


class Entities(NamedTuple):
    by_key: dict[tuple[int, int], Entity]  # by dimension and tag
    partition_count: int = 0


def read_entities(sections: dict[str, list[Section]], encoding: Encoding) -> Entities:
    """Return the entities of the model and of its partitions."""
    by_key, ghost_tags, partition_count = {}, [], 0
    for section in sections["Entities"] + sections["PartitionedEntities"]:
        stream = open_stream(section, encoding)
        if is_partitioned := section.name == "PartitionedEntities":
            partition_count = read_integer(stream)
            ghost_tags += read_list(stream, width=2)[::2]
        for dimension, count in enumerate(stream.read_array("size", 4).tolist()):
            for _ in range(count):
                tag = read_integer(stream, "int")
                entity = _read_entity(stream, encoding, dimension, tag, is_partitioned)
                by_key[dimension, tag] = entity
        stream.require_end()
    for key in product(range(4), ghost_tags):  # their cells repeat those of other partitions
        by_key.setdefault(key, Entity(0, []))
    return Entities(by_key, partition_count)


def _read_entity(
    stream: NumberStream, encoding: Encoding, dimension: int, tag: int, is_partitioned: bool
) -> Entity:
    """Return the next entity of `stream`, whose `tag` has been read."""
    parent_dimension, partitions = dimension, []
    if is_partitioned:
        parent_dimension, tag = stream.read_array("int", 2).tolist()
        partitions = read_list(stream)
    stream.read_array("double", 3 if dimension == 0 and encoding.version > 4 else 6)  # bounds
    physical_tags = [abs(tag) for tag in read_list(stream)]  # the sign is an orientation
    if dimension > 0:
        read_list(stream)  # bounding entities
        if encoding.version >= 4.2:
            read_list(stream, width=2)  # embedded entities
    if parent_dimension != dimension:  # an interface of partitions may repeat its parent's tags
        return Entity(0, [], tuple(partitions))
    return Entity(tag, physical_tags, tuple(partitions))


def read_nodes(section: Section, encoding: Encoding) -> tuple[Ints, Floats]:
    """Return the tags and the coordinates in $Nodes."""
    stream = open_stream(section, encoding)
    block_count, node_count = _read_section_header(stream, encoding)
    tags, points = [], [np.empty((0, 3))]
    for _ in range(block_count):
        dimension, _, is_parametric, count = _read_block_header(stream, encoding)
        width = 3 + (dimension if is_parametric else 0)
        if encoding.version == 4:
            block_tags, rows = stream.read_records(count, width)
        else:
            block_tags = stream.read_array("size", count)
            rows = stream.read_array("double", count * width).reshape(count, width)
        tags.append(block_tags)
        points.append(rows[:, :3])
    stream.require_end()
    _require_total(section, node_count, sum(map(len, tags)))
    return concatenate_indices(tags), np.vstack(points)


def read_elements(
    section: Section, encoding: Encoding, entities: Entities
) -> list[tuple[TaggedBlock, Entity]]:
    """Return the blocks in $Elements, each with its entity."""
    stream = open_stream(section, encoding, int)
    block_count, element_count = _read_section_header(stream, encoding)
    tag_type: NumberType = "int" if encoding.version == 4 else "size"
    blocks = []
    for index in range(block_count):
        dimension, tag, number, count = _read_block_header(stream, encoding)
        shape, node_count = get_element_type(number)
        rows = stream.read_array(tag_type, count * (1 + node_count)).reshape(count, 1 + node_count)
        entity = entities.by_key.get((dimension, tag))
        if entity is None and entities.by_key:
            raise InputError(
                f"$Elements refers to entity {tag} of dimension {dimension}, which is not in "
                "$Entities"
            )
        entity = entity or Entity(tag, [])
        constants = entity.model_tag, next(iter(entity.physical_tags), 0), index
        columns = [np.full(count, constant) for constant in constants]
        corner_tags = rows[:, 1 : 1 + shape.corner_count]
        blocks.append((TaggedBlock(shape, rows[:, 0], corner_tags, *columns), entity))
    stream.require_end()
    _require_total(section, element_count, sum(len(block.element_tags) for block, _ in blocks))
    return blocks


def require_all_partitions(
    blocks: list[tuple[TaggedBlock, Entity]], partition_count: int, has_model_entities: bool
) -> None:
    """Refuse one of the files that Mesh.PartitionSplitMeshFiles writes.

    From Gmsh 5, such a file has no $Entities, and may hold ghost cells of every other partition.
    """
    dimension = max((block.shape.dimension for block, _ in blocks), default=0)
    partitions = {
        partition
        for block, entity in blocks
        if block.shape.dimension == dimension
        for partition in entity.partitions
    }
    if partition_count > 1 and (len(partitions) == 1 or not has_model_entities):
        raise InputError(
            f"it holds only one of {partition_count} partitions. Save the mesh with "
            "Mesh.PartitionSplitMeshFiles = 0"
        )


def _read_section_header(stream: NumberStream, encoding: Encoding) -> list[int]:
    """Return the counts of blocks and of their entries."""
    return stream.read_array("size", 2 if encoding.version == 4 else 4)[:2].tolist()


def _read_block_header(stream: NumberStream, encoding: Encoding) -> tuple[int, int, int, int]:
    """Return the entity's dimension and tag, the block's type or flag, and its entry count."""
    dimension, tag, kind = stream.read_array("int", 3).tolist()
    if encoding.version == 4:
        dimension, tag = tag, dimension
    if not 0 <= dimension <= 3:
        raise InputError(f"a block of nodes or elements has the dimension {dimension}")
    return dimension, tag, kind, read_integer(stream)


def _require_total(section: Section, declared_count: int, count: int) -> None:
    """Raise `InputError` unless `section` has the number of entries that it declares."""
    if count != declared_count:
        raise InputError(f"${section.name} declares {declared_count} entries, but has {count}")
