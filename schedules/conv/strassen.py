"""One level of Strassen's algorithm: a 2×2 block product in seven multiplications.

The blocks are two neighbouring pixels, the halves of the channels and the halves of the filters.
Each matrix takes or gives the four quarters in row-major order.
"""

from fractions import Fraction

from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.conv.winograd import Matrix

# The halves start on a whole vector of any instruction set.
ALIGNMENT = 16


def _matrix(rows: str) -> Matrix:
    signs = {"+": 1, "-": -1, ".": 0}
    return tuple(tuple(Fraction(signs[sign]) for sign in row) for row in rows.split())


INPUT_MATRIX = _matrix("+..+ ..++ +... ...+ ++.. -.+. .+.-")  # pixel by channel half
FILTER_MATRIX = _matrix("+..+ +... .+.- -.+. ...+ ++.. ..++")  # channel half by filter half
OUTPUT_MATRIX = _matrix("+..+-.+ ..+.+.. .+.+... +-+..+.")  # pixel by filter half


def first_half(filters: int) -> int:
    """The second half is filled up to this many with zeros."""
    return round_up(filters, 2 * ALIGNMENT) // 2
