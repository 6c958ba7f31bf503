"""One file for each family of ops that `verify` can run."""

from tolmodel.empirical.families.attention import Attention
from tolmodel.empirical.families.casts import Cast, SrMean
from tolmodel.empirical.families.collectives import Collective
from tolmodel.empirical.families.conv import Conv
from tolmodel.empirical.families.functions import Function
from tolmodel.empirical.families.layers import Norm, Softmax
from tolmodel.empirical.families.products import Dot
from tolmodel.empirical.families.quantized import Quantize, ScaledMatmul
from tolmodel.empirical.families.scatter import Scatter
from tolmodel.empirical.families.sums import Cumsum, Sum
from tolmodel.empirical.family import Family

_ALL: tuple[type[Family], ...] = (
    Cast,
    SrMean,
    Sum,
    Cumsum,
    Collective,
    Scatter,
    Dot,
    ScaledMatmul,
    Quantize,
    Conv,
    Softmax,
    Norm,
    Attention,
    Function,
)
FAMILIES = {op: family for family in _ALL for op in family.ops}
