"""The tables of `Model.summary`."""

import contextlib
import math
import textwrap
from collections.abc import Iterator

import numpy as np
from scipy import special

from ..inference.coefficient_table import (
    CoefficientRow,
    count_unlisted_coefficients,
    list_coefficients,
    list_joint_parameters,
)
from ..inference.effects import Effects
from ..inference.estimates import Inference
from ..inference.random_effects import compute_variance_components
from ..inference.significance import compute_p_value
from .tables import Summary, Table

# Limits on the size of a summary.
_MAX_TERMS = 100
_MAX_COEFFICIENTS = 60
_NOTE_WIDTH = 100

_MIN_PRINTED_P_VALUE = 1e-16  # the approximations behind a smaller one have no accuracy
_OVERDISPERSION_THRESHOLD = 1.3  # at this Pearson dispersion, the true standard errors are 14% larger
_OVERDISPERSION_SIGNIFICANCE_LEVEL = 1e-3  # so that the noise of a small sample does not trigger the note
# Pearson's dispersion is listed in place of "dispersion". "width" is the bandwidth of the smoothed quantile loss.
_UNLISTED_NUISANCE_NAMES = ("dispersion", "width")


def build_summary(effects: Effects) -> Summary:
    inference = effects.inference
    tables = list(_iter_output_tables(effects))
    if inference.scale is not None:
        tables += [[["log σ"]], *_iter_output_tables(Effects(inference.scale))]
    tables.append(_build_model_table(inference))
    try:
        _ = inference.error_models
    except ValueError as error:
        tables.append([[f"No standard errors: {error}."]])
    if notes := effects.result.specification.notes:
        tables.append([[line] for note in notes for line in textwrap.wrap(note, _NOTE_WIDTH)])
    return Summary.from_tables(tables)


def _format_number(value: float, format_spec: str) -> str:
    return "" if math.isnan(value) else format(value, format_spec)


def _format_p_value(p_value: float) -> str:
    return f"<{_MIN_PRINTED_P_VALUE:g}" if p_value < _MIN_PRINTED_P_VALUE else _format_number(p_value, ".2g")


def _format_deviance_explained(inference: Inference, output: int) -> tuple[str, str]:
    return "deviance explained", _format_number(inference.compute_deviance_explained(output), ".1%")


def _build_model_table(inference: Inference) -> Table:
    result = inference.result
    family = inference.family
    rows = [("family", family.description)]
    if not family.has_default_link:
        rows.append(("link", family.link_function.name))
    rows += [
        ("rows", f"{result.training_summary.row_count:,}"),
        ("penalty", str(result.specification.penalty)),
        ("solver", result.specification.solver),
        ("converged", "yes" if result.converged else "no"),
    ]
    if family.has_class_target:
        rows.append(_format_deviance_explained(inference, 0))
    with contextlib.suppress(ValueError):  # raised if the model has no likelihood, or no edf
        rows.append(("log-likelihood", f"{inference.compute_log_likelihood():.8g}"))
        rows.append(("AIC", f"{inference.compute_aic():.8g}"))
    with contextlib.suppress(ValueError):
        rows.append(("edf", f"{sum(inference.compute_edfs()):.2f}"))
    return rows


def _iter_output_tables(effects: Effects) -> Iterator[Table]:
    inference = effects.inference
    output_count = len(effects.result.estimates)
    for output in range(output_count):
        if output_count > 1:
            yield [[_format_output_title(inference, output)]]
        yield from _iter_term_tables(effects, output)
        yield from _iter_fit_tables(inference, output)
        if inference.has_standard_errors:
            yield from _iter_random_effect_tables(effects, output)
        coefficients = list_coefficients(effects, output)
        if coefficients:
            yield _format_coefficients("coefficient", coefficients[:_MAX_COEFFICIENTS])
        if omitted_count := len(coefficients[_MAX_COEFFICIENTS:]) + count_unlisted_coefficients(effects):
            yield [[f"... and {omitted_count:,} more, in model.names, model.coef and model.stderr"]]
        if parameters := list_joint_parameters(effects, output):
            yield _format_coefficients("parameter", parameters)


def _format_output_title(inference: Inference, output: int) -> str:
    if inference.family.has_class_outputs:
        assert inference.family.classes is not None
        return f"class {inference.family.classes[output]}"
    target_names = inference.result.specification.target_names
    return f"output {target_names[output] if target_names else output}"


def _format_coefficients(title: str, rows: list[CoefficientRow]) -> Table:
    formatted_rows = [(row.name, f"{row.estimate:.6g}", _format_number(row.stderr, ".4g")) for row in rows]
    return [(title, "estimate", "stderr"), *formatted_rows]


def _iter_term_tables(effects: Effects, output: int) -> Iterator[Table]:
    """Yield the table of the `_MAX_TERMS` terms of largest variance, in the basis's order, and its footnotes."""
    all_effects = list(effects.by_label.values())
    if not all_effects:
        return
    estimate = effects.result.estimates[output]
    variances = effects.get_variances(output)
    fractions = variances / (variances.sum() or math.nan)
    rows = [["term", "size", "edf", "p-value", "share", ""]]
    for index in np.sort(np.argsort(-variances, kind="stable")[:_MAX_TERMS]):
        effect = all_effects[index]
        edf = effects.compute_edf(effect, output)
        p_value = compute_p_value(effects, effect, output) if effects.inference.has_standard_errors else math.nan
        rows.append(
            [
                effect.label,
                str(len(effect.features)),
                _format_number(edf, ".2f"),
                _format_p_value(p_value),
                _format_number(fractions[index], ".1%"),
                "*" if estimate.term_statistics[effect.term_index].is_too_small else "",
            ]
        )
    yield rows
    if len(all_effects) > _MAX_TERMS:
        yield [[f"... and {len(all_effects) - _MAX_TERMS:,} terms of smaller shares, in model.terms"]]
    if any(row[-1] for row in rows):
        yield [["* This basis is too small for its curve: give it more functions."]]


def _iter_fit_tables(inference: Inference, output: int) -> Iterator[Table]:
    """Yield the deviance explained, the family's estimates and the dispersion, then any note on overdispersion."""
    family = inference.fitted_families[output]
    rows = [_format_deviance_explained(inference, output)] if family.has_pearson_statistic else []
    arguments = family.get_arguments()
    nuisance_names = [name for name in inference.family.nuisance_names if name not in _UNLISTED_NUISANCE_NAMES]
    rows += [(name, f"{arguments[name]:.6g}") for name in nuisance_names]
    dispersion = _compute_pearson_dispersion(inference, output)
    rows.append(("dispersion", _format_number(dispersion, ".6g")))
    if rows := [(name, text) for name, text in rows if text]:
        yield rows

    if family.is_count and not family.has_dispersion and dispersion > _OVERDISPERSION_THRESHOLD:
        df = inference.observation_count - inference.compute_edfs()[output]
        if special.chdtrc(max(df, 1), dispersion * df) < _OVERDISPERSION_SIGNIFICANCE_LEVEL:
            yield [
                [f"The counts are overdispersed: they vary {dispersion:.3g} times as much as this family allows,"],
                ['so errors and intervals are too narrow. Try family="negative_binomial".'],
            ]


def _compute_pearson_dispersion(inference: Inference, output: int) -> float:
    """Return Pearson's χ² / residual df if the family uses it or assumes a dispersion of 1; otherwise NaN."""
    family = inference.family
    assumes_unit_dispersion = family.has_pearson_statistic and not family.has_dispersion
    if not (inference.has_standard_errors and (family.uses_pearson_dispersion or assumes_unit_dispersion)):
        return math.nan
    residual_df = inference.observation_count - inference.compute_edfs()[output]
    return inference.result.estimates[output].pearson_chi2 / max(residual_df, 1)


def _iter_random_effect_tables(effects: Effects, output: int) -> Iterator[Table]:
    if variances := compute_variance_components(effects, output):
        rows = [(label, f"{variance:.4g}", f"{math.sqrt(variance):.4g}") for label, variance in variances.items()]
        yield [("random effect", "variance", "standard deviation"), *rows]
