"""For the thresholds of the finite differences, outcomes and costs that depend on them."""

import torch
from torch.overrides import TorchFunctionMode

from tests.functions import (
    leaf,
    leaf_of,
    only_narrow,
)
from tests.random_functions import Case
from tests.scenarios import (
    around,
    catches,
    gate,
    inside,
    noisy,
    off_by,
    outcome,
    sawtooth,
    single,
    sort,
    stairs,
)


@catches(
    "precision.float32.felt_up_to down",
    "room._SHORT_OF_THE_EDGE down",
    "stencils.BOTH_SIDES.misfit_gain up",
    "ladder.RUNG down",
    "tolerance.GROSS down",
    "modes.SUSPECT up",
    "dense.ROUNDS up",
    "precision.float32.aim down",
    "precision.float32.aim up",
    "tolerance.REORDERED up",
    "precision.float32.grid down",
)
def test_smooth_float32_functions_take_few_steps():
    assert outcome(only_narrow(lambda x: x.softmax(0)), single(4), evaluations=35) == "pass"
    assert outcome(only_narrow(torch.relu), single(4), evaluations=25) == "pass"
    func, x = only_narrow(torch.sin), around(40, 20, 4, torch.float32)
    assert outcome(func, x, evaluations=50) == "pass"
    assert outcome(only_narrow(torch.exp), single(300), backward_passes=45) == "pass"
    assert outcome(only_narrow(lambda x: (20 * x).sin()), single(300), evaluations=120) == "pass"


@catches(
    "precision.bfloat16.dense_reach up",
    "precision.bfloat16.dense_reach down",
    "precision.bfloat16.widest_reach down",
    "precision.bfloat16.felt_up_to down",
    "precision.bfloat16.grid up",
    "stencils.BOTH_SIDES.noise_gain up",
    "precision.float16.grid up",
)
def test_a_missing_half_precision_term_is_found_without_a_sweep():
    func, x = lambda x: x * gate(x.detach(), torch.bfloat16), leaf(30)
    assert outcome(func, x, evaluations=130) == "wrong_gradient"
    func, x = lambda x: x.detach().half().double() + 0 * x, leaf(30)
    assert outcome(func, x, evaluations=150) == "wrong_gradient"


@catches(
    "stencils.BOTH_SIDES.noise_gain down",
    "stencils.ONE_SIDE.misfit_gain up",
    "stencils.ONE_SIDE.noise_gain up",
    "tolerance.RESOLVED down",
    "modes.SUSPECT down",
    "precision.float32.dense_reach up",
    "precision.float32.widest_reach up",
    "sizes._SAMPLE down",
    "dense.ROUNDS down",
)
def test_a_large_value_in_float32_is_resolved_by_wide_steps():
    assert outcome(only_narrow(lambda x: x.sin() + 100), single(300), evaluations=85) == "pass"
    func, x = only_narrow(inside(2, 9, lambda x: x.sin() + 1000)), around(5, 0.5, 30, torch.float32)
    assert outcome(func, x, evaluations=110) == "pass"


@catches(
    "precision.float16.first_reach down",
    "precision.float16.widest_reach down",
    "precision.float16.felt_up_to up",
    "comparison._HEADROOM up",
    "precision.bfloat16.felt_up_to up",
    "hearing._OTHER_STEPS down",
)
def test_a_fault_behind_half_precision_is_found_at_large_inputs():
    func, x = off_by(-1, lambda x: x.half().double().log()), around(300, 100, 3)
    assert outcome(func, x, evaluations=130) == "wrong_gradient"
    func, x = off_by(-1, lambda x: x.bfloat16().double().log()), around(300, 100, 3)
    assert outcome(func, x) == "wrong_gradient"


@catches(
    "precision.float64.widest_reach down",
    "stencils.BOTH_SIDES.misfit_gain down",
    "ladder._STILL_NOISE down",
    "hearing._AIM up",
    "hearing._AIM down",
    "ladder._INSIDE_A_STAIR up",
)
def test_a_noisy_or_stepped_entry_is_resolved_at_a_modest_cost():
    assert outcome(lambda x: noisy(x.sin(), 1e-7), leaf(3), evaluations=240) == "pass"
    assert outcome(lambda x: stairs(x, 1e-7).sin(), leaf(3), evaluations=120) == "pass"
    func, x = lambda x: sawtooth(stairs(x, 1e-7), 30).mean() + 1000, leaf(4, seed=3)
    assert outcome(func, x, evaluations=300) == "pass"


@catches(
    "precision.float16.first_reach up",
    "precision.float16.widest_reach up",
    "precision.float16.felt_up_to down",
    "precision.bfloat16.first_reach up",
    "precision.bfloat16.widest_reach up",
)
def test_steps_for_half_precision_stay_near_the_inputs():
    func, x = inside(2, 9, off_by(-1, lambda x: x.half().double())), around(5, 0.5, 3)
    assert outcome(func, x) == "wrong_gradient"
    func, x = inside(2, 9, off_by(-1, lambda x: x.bfloat16().double())), around(5, 0.5, 3)
    assert outcome(func, x) == "wrong_gradient"


@catches(
    "casts._SHAKES down", "differences._NOTICED down", "casts._HARD_SHAKE up", "casts._SHAKES up"
)
def test_a_cast_that_hardly_moves_the_outputs_costs_little():
    assert outcome(lambda x: x.sin() + 10 + 1e-6 * x.float(), leaf(30), evaluations=50) == "pass"
    assert outcome(lambda x: x.sin() * (x.bfloat16() > 0), leaf(30), evaluations=20) == "pass"
    func, x = lambda x: x.sin() * (x.bfloat16() > 2), around(1.3, 0.2, 30)
    assert outcome(func, x, evaluations=20) == "pass"


@catches(
    "precision.TORCH_STEP up",
    "room._SHORT_OF_THE_EDGE up",
    "room._TELLING_SLICE up",
)
def test_no_step_crosses_the_edge_of_a_small_tensor_or_of_a_slice():
    assert outcome(inside(0, 9, torch.log), around(6e-6, 3e-6, 10)) == "pass"
    positive = inside(0, 9, torch.sin)
    x = leaf_of([-0.5] + [1e-3] * 99)
    assert outcome(lambda x: x[0] + positive(x[1:]).sum() + 1e4, x) == "pass"
    x = torch.stack([leaf(1500), around(0.5, 0.4999, 1500)]).detach().requires_grad_()
    assert outcome(lambda x: x[0] + positive(x[1]) + 1e3, x) == "pass"


@catches(
    "ladder._CLEAR_ALONE up",
    "precision.float64.stair down",
    "ladder._CLEAR_ALONE down",
)
def test_stairs_that_a_step_fits_on_are_neither_passed_nor_accused():
    assert outcome(only_narrow(lambda x: x * stairs(x.detach(), 1e-5)), single(2)) == "precision"
    assert outcome(lambda x: x * stairs(x.detach(), 1e-5), leaf(3)) == "precision"


@catches("room._CROSSING up")
def test_a_large_tensor_crosses_an_edge_only_by_a_little():
    assert outcome(inside(-0.05, 9, lambda x: x.sin() + 1e4), around(0.4, 0.41, 3000)) == "pass"
    func = inside(-0.1, 9, off_by(2, lambda x: x.sin() + 1e4, 0))
    x = leaf(3000).detach().abs()
    x[:2] = x.new_tensor([1e-3, -1e-9])
    x.requires_grad_()
    assert outcome(func, x) == "wrong_gradient"


@catches("ladder._INSIDE_A_STAIR down", "precision.float32.stair up")
def test_wide_stairs_in_float32_are_meant():
    func, x = only_narrow(lambda x: x * stairs(x.detach(), 0.01)), single(1)
    assert outcome(func, x, evaluations=85) == "pass"
    assert outcome(only_narrow(lambda x: (x * 100).floor()), single(4)) == "pass"


@catches("differences._NOTICED up")
def test_a_missing_term_that_barely_moves_the_outputs_does_not_pass():
    assert outcome(lambda x: x * x.detach().bfloat16().sigmoid(), leaf_of([0.2])) != "pass"
    assert outcome(lambda x: x + 3e5 + 3e-3 * x.detach().half(), around(0.5, 0.3, 3)) != "pass"


@catches(
    "precision.float64.felt_up_to down",
    "precision.float32.first_reach up",
    "ladder._STILL_NOISE up",
)
def test_steps_stay_near_the_inputs():
    func, x = inside(199, 202, off_by(2, torch.sin)), around(200.5, 0.5, 4)
    assert outcome(func, x) == "wrong_gradient"
    func, x = only_narrow(inside(2, 9, off_by(2, torch.sin))), around(5, 0.5, 3, torch.float32)
    assert outcome(func, x) == "wrong_gradient"
    func, x = only_narrow(inside(4, 6, torch.sin)), around(5, 0.5, 30, torch.float32)
    assert outcome(func, x) == "pass"


@catches("precision.bfloat16.first_reach down")
def test_what_bfloat16_cannot_resolve_is_given_up_soon():
    func, x = lambda x: x * gate(x, torch.bfloat16), leaf(2)
    assert outcome(func, x, evaluations=110) != "wrong_gradient"


@catches(
    "line._FEWEST_SPACINGS up",
    "ladder._REACHES up",
    "line._FINEST_AT_ZERO up",
    "stencils._BREAK up",
)
def test_a_kink_a_jump_or_a_pole_close_by_is_cleared():
    func, x = only_narrow(lambda x: (x - 0.5).abs()), leaf_of([0.5 + 1e-4], torch.float32)
    assert outcome(func, x, evaluations=90) == "pass"
    assert outcome(lambda x: x * x.floor(), leaf_of([2 + 1e-7, 0.3]), evaluations=170) == "pass"
    assert outcome(lambda x: (x + 1e-12).log(), leaf_of([0.0])) == "pass"
    assert outcome(lambda x: (x + 1e-13).log(), leaf_of([0.0])) == "pass"


@catches("precision.float32.grid up", "precision.float64.felt_up_to up", "precision.MARGIN down")
def test_a_fault_of_some_percent_shows_through_rounding():
    assert outcome(only_narrow(off_by(1.05, torch.relu, slice(2))), single(4)) == "wrong_gradient"
    func, x = off_by(1.1, lambda x: noisy(x.log(), 1e-7)), around(1e8, 5e7, 4)
    assert outcome(func, x) == "wrong_gradient"
    assert outcome(off_by(1.1, lambda x: x * gate(x, torch.float16)), leaf(2)) == "wrong_gradient"


@catches("tolerance.RESOLVED up", "precision.float16.dense_reach up")
def test_half_precision_does_not_pass_an_error_of_two_percent():
    assert outcome(off_by(1.02, lambda x: x * gate(x, torch.float16)), leaf(2)) != "pass"
    assert outcome(off_by(1.02, lambda x: x.half().double().square().sum()), leaf(3000)) != "pass"


@catches("ladder._LAST_DIGITS up")
def test_a_straight_through_gradient_is_wrong_beside_a_large_value():
    assert outcome(lambda x: 20 + stairs(x, 0.1), leaf(3)) == "wrong_gradient"


@catches(
    "line._SHEER down",
)
def test_a_missing_term_that_is_fine_or_finely_stepped_is_found():
    assert outcome(lambda x: x + (3e5 * x.detach()).sin() / 3e5, leaf(4)) == "wrong_gradient"
    func, x = lambda x: torch.cat([sort(x), stairs(x[:2].detach(), 1e-8)]), leaf(3000)
    assert outcome(func, x) == "wrong_gradient"


@catches("line._GROWTH down", "line._FINEST_AT_ZERO down", "line._FEWEST_SPACINGS down")
def test_a_jump_at_the_inputs_is_no_slope():
    assert outcome(torch.floor, leaf_of([2.0, 2.5])) == "kink"
    assert outcome(lambda x: (x + 1).floor(), leaf_of([0.0])) == "kink"
    assert outcome(only_narrow(torch.floor), leaf_of([2.0], torch.float32)) == "kink"


@catches(
    "ladder._LONG_SUM up",
)
def test_many_kinks_or_stairs_in_float32_pass_without_a_sweep():
    func, x = only_narrow(lambda x: sawtooth(x, 30).mean()), around(3, 1, 12_000, torch.float32)
    assert outcome(func, x, max_jacobian_entries=0, evaluations=220) == "pass"
    func = only_narrow(lambda x: 1e-7 * stairs(x, 1e-5).tanh().mul(4).exp())
    assert outcome(func, single(3000, seed=3), max_jacobian_entries=0) == "pass"


@catches("precision.float16.dense_reach down")
def test_a_weak_float16_term_needs_no_sweep():
    assert outcome(lambda x: x.sin() + 1e-3 * x.half(), leaf(3000), evaluations=110) == "pass"


@catches("ladder._LAST_DIGITS down")
def test_a_jump_in_the_last_digits_is_taken_for_rounding():
    assert Case.draw(1827).verdict(faulty=False) != "wrong_gradient"


class _Operations(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


@catches("line._AT_ONCE down", "line._KEPT_VALUES down")
def test_a_large_float32_check_reuses_its_values_and_fits_many_rows_at_once():
    func, x = only_narrow(torch.sin), around(3, 1, 100_000, torch.float32)
    with _Operations() as operations:
        assert outcome(func, x, evaluations=46) == "pass"
    assert operations.count < 10_000


@catches("precision.bfloat16.grid down")
def test_a_fault_of_a_fifth_behind_bfloat16_is_found_soon():
    func = off_by(1.2, lambda x: x.bfloat16().double().sin())
    assert outcome(func, leaf(3000), evaluations=230) == "wrong_gradient"


@catches("local_slopes._SPACINGS up")
def test_a_pole_under_a_large_value_is_not_accused():
    x = leaf_of([23.561592], torch.float32)
    assert outcome(only_narrow(lambda x: x.tan() + 1e7), x) in ("pass", "precision", "kink")
