"""Packs a tree of arrays into one vector per dtype, because each transfer to a GPU is slow."""

import math
from collections import defaultdict
from typing import Any

import jax

from td3.types import Tensor

PackedTree = dict[str, Tensor]  # keyed by dtype


def get_layout(tree: Any) -> Any:
    """Return `tree` with the shape and dtype of each array in place of the array."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def pack_tree(tree: Any) -> PackedTree:
    vectors = defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        vectors[leaf.dtype.name].append(leaf.ravel())
    return {dtype: jax.numpy.concatenate(parts) for dtype, parts in vectors.items()}


def unpack_tree(packed: PackedTree, layout: Any) -> Any:
    """Invert `pack_tree`, given the result of `get_layout`."""
    offsets = dict.fromkeys(packed, 0)

    def take_leaf(leaf: Any) -> Tensor:
        start = offsets[leaf.dtype.name]
        offsets[leaf.dtype.name] = stop = start + math.prod(leaf.shape)
        return packed[leaf.dtype.name][start:stop].reshape(leaf.shape)

    return jax.tree.map(take_leaf, layout)
