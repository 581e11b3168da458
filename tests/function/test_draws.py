import torch

from gradconf.function.draws import Draws
from gradconf.function.space import CPU


def test_a_long_vector_can_be_drawn_inside_a_vmap():
    expected = Draws(CPU).vector(2**19)
    found = torch.vmap(lambda one: one * Draws(CPU).vector(2**19))(torch.ones(2, device=CPU))
    assert torch.equal(found, expected.expand(2, -1))
