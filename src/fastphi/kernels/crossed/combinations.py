"""Find each row's combination of levels in a trie of the combinations that a product of categories has.

The nodes at depth d are the distinct prefixes of d + 1 codes, in lexicographic order, so a leaf's index is that of its
combination. At depth 0, a node is the first factor's code itself. The children of a node are consecutive.
"""

import numpy as np
from numpy import ndarray as Array

from ..runtime.compiler import inlined, routine
from ..runtime.records import FORMULA

# The parameters of `fill_combination`: a header, a record for each factor, and then the arrays of the trie.
_FACTOR_COUNT, _FIRST_LEVEL_COUNT, _ACCEPTS_UNSEEN, _UNSEEN_FEATURE, _HEADER_SIZE = range(5)
# A record's last two fields are offsets in the parameters: of each parent's first child, and of each child's code.
_SLOT, _MISSING_CODE, _CHILD_STARTS, _CHILD_CODES, _RECORD_SIZE = range(5)


def build_parameters(
    codes: Array, slots: list[int], missing_codes: list[int], *, accepts_unseen: bool, has_unseen_level: bool
) -> Array:
    """Return the parameters of `fill_combination`. `codes` is (factors, combinations), in lexicographic order."""
    factor_count, combination_count = codes.shape
    first_level_count = codes[0, -1] + 1
    header = factor_count, first_level_count, accepts_unseen, combination_count if has_unseen_level else -1
    factor_records = np.zeros((factor_count, _RECORD_SIZE))
    factor_records[:, _SLOT] = slots
    factor_records[:, _MISSING_CODE] = missing_codes
    arrays = []
    offset = _HEADER_SIZE + factor_records.size
    parents = codes[0]  # of each combination, at the previous depth
    for factor in range(1, factor_count):
        is_new_child = np.diff([parents, codes[factor]], prepend=-1).any(0)
        child_starts = np.append(0, np.cumsum(np.bincount(parents[is_new_child])))
        child_codes = codes[factor, is_new_child]
        factor_records[factor, [_CHILD_STARTS, _CHILD_CODES]] = offset, offset + len(child_starts)
        arrays += [child_starts, child_codes]
        offset += len(child_starts) + len(child_codes)
        parents = np.cumsum(is_new_child) - 1
    return np.concatenate([header, factor_records.ravel(), *arrays], dtype=np.float64)


@inlined
def _find_children(
    child_starts: Array, child_codes: Array, codes: Array, nodes: Array, counts: Array, is_found: Array, row_count: int
) -> None:
    """Replace each row's node by its child that has the row's code. Without one, set `is_found` to 0.

    The binary searches of all rows advance together and have no branches, so that their cache misses overlap. A row's
    candidates are the `counts` children from `nodes` on.
    """
    max_count = 0
    for i in range(row_count):
        start = int(child_starts[nodes[i]])
        count = int(child_starts[nodes[i] + 1]) - start
        is_found[i] *= count > 0
        nodes[i] = start
        counts[i] = count
        max_count = max(max_count, count)
    while max_count > 1:
        max_count -= max_count // 2
        for i in range(row_count):
            half = counts[i] >> 1
            nodes[i] += half * (child_codes[np.uint64(nodes[i] + half)] <= codes[i])
            counts[i] -= half
    for i in range(row_count):
        is_found[i] *= child_codes[nodes[i]] == codes[i]


@inlined
def _accepts_unseen_combination(parameters: Array, tile: Array, row: int) -> bool:
    is_accepted: bool = parameters[_ACCEPTS_UNSEEN] != 0.0
    for factor in range(int(parameters[_FACTOR_COUNT])):
        record = parameters[_HEADER_SIZE + _RECORD_SIZE * factor :]
        is_accepted |= tile[int(record[_SLOT]), row] == record[_MISSING_CODE]
    return is_accepted


@routine(FORMULA, from_python=True)
def fill_combination(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Fill the one-hot encoding of the combinations of the factors' codes, with one scratch slot.

    An unseen combination has the value NaN, unless all are accepted or it has a factor's missing code. It then has the
    value 1 at the unseen level if there is one, and otherwise the value 0.
    """
    out, features = tile[out_slot], index[out_slot]
    first_codes = tile[int(parameters[_HEADER_SIZE + _SLOT])]
    for i in range(row_count):
        is_valid = 0 <= first_codes[i] < parameters[_FIRST_LEVEL_COUNT]
        out[i] = is_valid
        features[i] = int(first_codes[i]) if is_valid else 0
    for factor in range(1, int(parameters[_FACTOR_COUNT])):
        record = parameters[_HEADER_SIZE + _RECORD_SIZE * factor :]
        child_starts = parameters[int(record[_CHILD_STARTS]) :]
        child_codes = parameters[int(record[_CHILD_CODES]) :]
        _find_children(
            child_starts, child_codes, tile[int(record[_SLOT])], features, index[scratch_slot], out, row_count
        )

    unseen_feature = int(parameters[_UNSEEN_FEATURE])
    unseen_value = 1.0 if unseen_feature >= 0 else 0.0
    for i in range(row_count):
        if out[i] == 0.0:
            out[i] = unseen_value if _accepts_unseen_combination(parameters, tile, i) else np.nan
            features[i] = max(unseen_feature, 0)
