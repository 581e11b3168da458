"""The two ways in which autograd multiplies by the Jacobian."""

from gradconf.function.forward import Forward as Forward
from gradconf.function.reverse import Reverse as Reverse
from gradconf.function.reverse import require_repeatable_values as require_repeatable_values

Mode = Reverse | Forward
