"""Faults of twice the tolerance or more, planted at random places."""

from typing import NamedTuple

import torch

from tests.functions import leaf, with_entries

KINDS = ("one entry", "cancelling pair", "off the diagonal", "conjugate", "one output", "jvp only")


class Fault(NamedTuple):
    func: object
    inputs: tuple
    options: dict
    output: str
    cells: set

    def is_named_by(self, error):
        check = "forward_ad" if self.options else "backward_ad"
        named = (error.check, error.cause, error.output) == (check, "wrong_gradient", self.output)
        return named and (*error.output_index, *error.input_index) in self.cells


def plant(kind, size, generator):
    dtype = torch.complex128 if kind == "conjugate" else torch.float64
    x = leaf(size, seed=generator.randrange(2**31), dtype=dtype)
    here, there, third = generator.sample(range(size), 3)
    slope = x[here].detach().cos().item()
    times = generator.choice([-1, 1]) * generator.choice([2, 2, 5, 100])
    off_diagonal, on_diagonal = times * 1e-5, times * (1e-5 + 1e-3 * abs(slope))
    if kind == "conjugate":  # where it makes a difference of twice the tolerance
        slopes = x.detach().cos()
        visible = (2 * slopes.imag.abs() >= 2 * (1e-5 + 1e-3 * slopes.abs())).nonzero()[:, 0]
        here = int(generator.choice(visible))
        entries = {(here, here): -2j * slopes[here].imag.item()}
    elif kind == "cancelling pair":
        entries = {(here, there): off_diagonal, (here, third): -off_diagonal}
    elif kind == "off the diagonal":
        entries = {(here, there): off_diagonal}
    else:
        entries = {(here, here): on_diagonal}
    forward_only = kind == "jvp only" or generator.random() < 0.4
    faulty = with_entries(torch.sin, entries, reverse=not forward_only)
    options = {"check_forward_ad": True} if forward_only else {}
    if kind == "one output":
        return Fault(lambda x: (x.cos(), faulty(x)), (x,), options, "output[1]", set(entries))
    return Fault(faulty, (x,), options, "output", set(entries))
