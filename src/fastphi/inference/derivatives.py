"""∂η/∂x. By the product rule it is itself a linear model, so the kernels of prediction compute it."""

from collections import defaultdict

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix
from ..engine.terms import Term
from ..sources.chunk import Chunk
from ..sources.schema import Key
from .predictor import Predictor


class DerivativePredictor:
    """Holds, for each numeric column, the layout and coefficients of the model's derivative with respect to it."""

    def __init__(self, predictor: Predictor, columns: tuple[Key, ...]) -> None:
        self.columns = columns
        self.eta_shape = predictor.eta_shape
        terms_by_column: defaultdict[Key, list[tuple[Term, slice]]] = defaultdict(list)
        for term in predictor.layout.terms:
            for atom_index, atom in enumerate(term.atoms):
                if atom.is_categorical or atom.is_missing_indicator:
                    continue
                for column_index, key in enumerate(atom.keys):
                    derivative_term = term.definition._replace(derivative=(atom_index, column_index))
                    terms_by_column[key].append((derivative_term, term.features))
        self.models = {}
        for key, terms in terms_by_column.items():
            layout, indices = predictor.layout.select_terms(terms)
            self.models[key] = layout, predictor.coef[:, indices]

    def predict(self, chunk: Chunk) -> Array:
        """Return ∂η/∂x, of the shape (n, len(columns), *eta_shape). It is 0 for a category or a missing value."""
        derivatives = np.zeros((chunk.row_count, len(self.columns), *self.eta_shape))
        for column_index, key in enumerate(self.columns):
            if key not in self.models:
                continue
            layout, coef = self.models[key]
            values = DesignMatrix(layout, chunk).matvec(coef, with_offset=False)
            derivatives[:, column_index] = values.T if self.eta_shape else values[0]
            if key in chunk.missing_masks:
                derivatives[chunk.missing_masks[key], column_index] = 0
        return derivatives
