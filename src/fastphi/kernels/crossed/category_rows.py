"""The workers that read one grouped category from a tile, as each row's level and its values in that level's block.

`vectors` has a row for each of the category's terms: its index in the program, its first index within a level's block,
and its number of features for each level.
"""

import numpy as np
from numpy import ndarray as Array

from ..runtime.compiler import inlined, routine
from ..runtime.records import PAD, ROW_INDEX, TARGET, WORKER, get_arguments, get_terms, view
from ..tile import FILL_TILE, call_fill, fill_tile

# The columns of `vectors`.
_TERM_INDEX, _BLOCK_OFFSET, _FEATURES_PER_LEVEL = range(3)


@inlined
def _locate_features(program: Array, vectors: Array, index: Array, levels: Array, row_count: int) -> None:
    """Set each row's level, and replace the category's feature indices in `index` by their indices within a block."""
    for t in range(len(vectors)):
        term = get_terms(program)[int(vectors[t, _TERM_INDEX])]
        block_offset = int(vectors[t, _BLOCK_OFFSET])
        features_per_level = np.uint32(vectors[t, _FEATURES_PER_LEVEL])
        if t == 0:
            features = index[term.slot]
            for i in range(row_count):
                levels[i] = features[i] if features_per_level == 1 else np.uint32(features[i]) // features_per_level
        for slot in range(term.slot, term.slot + term.width):
            features = index[slot]
            for i in range(row_count):
                features[i] += block_offset - levels[i] * features_per_level


@routine(WORKER, calls=(fill_tile,))
def write_category_rows(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Write the int32 levels to the job's output, and count the values that are not 1 in accumulator[0].

    If the job has a second output, it is a matrix of zeros with rows of `output_stride` bytes, and receives the values.
    """
    arguments = get_arguments(job)[0]
    width = arguments.output_stride // 8
    tile_row_count = tile.shape[1] - PAD
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        call_fill(FILL_TILE, (program, job, tile, index, first_row, row_count))
        _locate_features(
            program, vectors, index, view(arguments.output + 4 * first_row, row_count, np.int32), row_count
        )
        out = view(arguments.second_output + first_row * arguments.output_stride, row_count * width, np.float64)
        for t in range(len(vectors)):
            term = get_terms(program)[int(vectors[t, _TERM_INDEX])]
            for slot in range(term.slot, term.slot + term.width):
                values, block_indices = tile[slot], index[slot]
                count = 0
                for i in range(row_count):
                    count += values[i] != 1.0
                accumulator[0] += count
                if arguments.second_output:
                    for i in range(row_count):
                        out[np.uint64(i * width + block_indices[i])] = values[i]


@routine(WORKER, calls=(fill_tile,))
def add_level_blocks(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Add Σ w·z·zᵀ over each level's rows to the job's output, where w is in the TARGET slot.

    The output has the shape (`row_count`, `mode`, `mode`). A launch must have one block of rows.
    """
    arguments = get_arguments(job)[0]
    terms = get_terms(program)
    width = arguments.mode
    out = view(arguments.output, arguments.row_count * width * width, np.float64)
    first_slot = terms[int(vectors[0, _TERM_INDEX])].slot
    last_term = terms[int(vectors[-1, _TERM_INDEX])]
    stop_slot = last_term.slot + last_term.width
    tile_row_count = tile.shape[1] - PAD
    weights, levels = tile[TARGET], index[ROW_INDEX]
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        call_fill(FILL_TILE, (program, job, tile, index, first_row, row_count))
        _locate_features(program, vectors, index, levels, row_count)
        for a in range(first_slot, stop_slot):
            for b in range(first_slot, stop_slot):
                for i in range(row_count):
                    entry = (levels[i] * width + index[a, i]) * width + index[b, i]
                    out[np.uint64(entry)] += weights[i] * (tile[a, i] * tile[b, i])
