"""Whether an update favours long or short completions."""

from dataclasses import dataclass

from scipy import special
from torch import Tensor

from afterword._support.choices import Aggregation
from afterword.errors import UsageError
from afterword.objectives import token_weights
from afterword.objectives._tensors import check_tokens, masked, per_token


@dataclass(frozen=True)
class LengthBias:
    """The regression of a row's weight in the update on its length."""

    slope: float
    standard_error: float
    p_value: float


def length_bias(
    advantages: Tensor,
    response_mask: Tensor,
    aggregation: Aggregation,
    *,
    norm_len: int | None = None,
    signed: bool = False,
) -> LengthBias:
    """Regress a row's weight in the update, sum(token weight x |advantage|), on its length.

    `signed` keeps the advantage's sign, and so asks whether long rows are pushed up or down.
    Null: that weight's mean does not depend on length. With HC3 errors, slope / error is then
    close to Student's t with B - 2 degrees of freedom.
    """
    advantages = per_token(advantages, response_mask)
    check_tokens(response_mask, advantages=advantages)
    mask = response_mask.cpu()
    advantages = masked(advantages.detach().cpu().double(), mask)
    weights = token_weights(mask, aggregation, norm_len=norm_len)
    mass = ((advantages if signed else advantages.abs()) * weights).sum(1)
    lengths, rows = mask.sum(1).double(), len(mask)
    if rows - int(lengths.unique(return_counts=True)[1].max()) < 2:
        raise UsageError("A length bias needs two rows that differ from the commonest length.")
    offsets = lengths - lengths.mean()
    spread = offsets.square().sum()
    slope = offsets @ mass / spread
    residuals = mass - mass.mean() - slope * offsets
    leverage = 1 / rows + offsets.square() / spread
    error = (offsets * residuals / (1 - leverage)).norm() / spread
    is_flat = mass.max() - mass.min() <= 1e-12 * mass.abs().max()
    p_value = 1.0 if is_flat else 2 * special.stdtr(rows - 2, -float(slope.abs() / error))
    return LengthBias(float(slope), float(error), float(p_value))
