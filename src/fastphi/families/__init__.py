"""Distributions of the target: their losses in a model, and their likelihoods for a plain sample."""

from ..checks import check_choice
from .base import Family
from .bernoulli import Bernoulli
from .custom import CustomFamily
from .gamma import Gamma
from .multinomial import Multinomial
from .negative_binomial import NegativeBinomial
from .normal import Normal, Scale
from .ordinal import Ordinal
from .poisson import Poisson
from .quantile import Quantile
from .student import StudentT
from .tweedie import Tweedie

__all__ = [
    "FAMILY_TYPES",
    "Bernoulli",
    "CustomFamily",
    "Family",
    "Gamma",
    "Multinomial",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Poisson",
    "Quantile",
    "Scale",
    "StudentT",
    "Tweedie",
    "resolve_family",
]

# The families that `family=` accepts by name.
_NAMED_FAMILIES = (
    Normal(),
    Bernoulli(),
    Poisson(),
    Gamma(),
    NegativeBinomial(),
    Tweedie(),
    Poisson(dispersion=None),
    Bernoulli(dispersion=None),
    Multinomial(),
    Ordinal(),
    StudentT(),
)
_ALIASES = {"gaussian": Normal(), "binomial": Bernoulli()}
_FAMILY_BY_NAME = {family.name: family for family in _NAMED_FAMILIES} | _ALIASES
# The families that a saved model may contain.
FAMILY_TYPES: dict[str, type[Family]] = {
    family.name: type(family) for family in (*_NAMED_FAMILIES, Quantile(0.5), Scale())
}


def resolve_family(family: str | Family) -> Family:
    """Validate the user's `family` argument, and look it up if it is a name."""
    if not isinstance(family, Family):
        return _FAMILY_BY_NAME[check_choice("family", family, _FAMILY_BY_NAME)]
    if type(family) not in (*FAMILY_TYPES.values(), CustomFamily) or isinstance(family, Scale):
        raise TypeError(
            f"{type(family).__name__} is not one of fastphi's families, and the compiled kernels would ignore what a "
            "subclass overrides; pass your loss to CustomFamily"
        )
    return family
