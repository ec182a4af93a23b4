"""One output of a model as the array that `fastphi.jit.predict_row` reads."""

import math
from functools import partial

import numpy as np
from numpy import ndarray as Array

from ..engine.layout import DesignLayout
from ..engine.packing import pack_class_probability, pack_predictor
from ..engine.terms import INTERCEPT
from ..families.links import LOG
from ..fitting.result import FitResult
from ..inference.predictor import Predictor


def pack_output(result: FitResult, predictor: Predictor, output: int) -> Array:
    """Pack the column `output` of the predicted mean, which is one output or the probability of one class."""
    family = predictor.family
    if predictor.layout.functions or family.has_python_mean:
        subject = "a Custom basis" if predictor.layout.functions else "a CustomFamily's mean"
        raise ValueError(f"a model with {subject} cannot be packed, since compiled code cannot call its function")

    specification = result.specification
    offset = specification.offset or 0.0
    if specification.needs_offset or isinstance(offset, str | tuple):
        offset = math.nan  # marks the offset as a required argument of `predict_row`
    pack = partial(pack_predictor, columns=specification.columns, ranges=result.training_summary.ranges)
    if not family.has_class_target:
        return pack(predictor.layout, predictor.coef[output], link=family.link_function, offset=offset)

    # The probability is 1 / (1 + Σⱼ exp(loadingsⱼ·η + constantsⱼ)), and each summand is a model with the log link.
    odds = family.get_class_odds(output)
    layout, coefs = _add_constants(predictor.layout, odds.loadings @ predictor.coef, odds.constants)
    offset_loadings = odds.loadings @ _get_offset_direction(len(predictor.coef), offset)
    summands = [
        pack(layout, coef, link=LOG, offset=loading) for coef, loading in zip(coefs, offset_loadings, strict=True)
    ]
    return pack_class_probability(summands, offset=offset)


def _get_offset_direction(output_count: int, offset: float) -> Array:
    """Return the change in each output's η for an offset of 1. For two classes, an offset is added to the log-odds."""
    if output_count == 2:
        return np.array([-0.5, 0.5])
    if output_count > 2 and offset != 0:
        raise ValueError(
            f"a model with an offset for each of {output_count} classes cannot be packed, since predict_row takes one"
        )
    return np.ones(output_count)


def _add_constants(layout: DesignLayout, coefs: Array, constants: Array) -> tuple[DesignLayout, Array]:
    """Add a constant to the intercept of each row of `coefs`. A layout without an intercept gains one if needed."""
    if not constants.any():
        return layout, coefs
    if not layout.has_intercept:
        intercept = INTERCEPT, slice(layout.feature_count, layout.feature_count + 1)
        layout, indices = layout.select_terms([intercept, *((term.definition, term.features) for term in layout.terms)])
        coefs = np.column_stack([coefs, np.zeros(len(coefs))])[:, indices]
    return layout, np.ascontiguousarray(np.column_stack([coefs[:, 0] + constants, coefs[:, 1:]]))
