"""For the thresholds of the comparison, outcomes and costs that depend on them."""

import torch
from torch.autograd import forward_ad

from tests.benchmarks.workloads import WORKLOADS
from tests.functions import (
    backward_through,
    failure_of,
    leaf,
    leaf_of,
    only_narrow,
    scaled_gradient,
    with_entries,
)
from tests.scenarios import (
    around,
    catches,
    gate,
    if_sparse,
    noisy,
    off_by,
    outcome,
    rough,
    rounded_backward,
    sawtooth,
    single,
    sort,
    stairs,
    starting_with,
    unseen,
)


@catches(
    "ladders of steps off",
    "groups of inputs off",
    "precision.float32.first_reach down",
    "precision.float32.dense_reach down",
    "precision.float32.widest_reach down",
    "groups._RESIDUE up",
    "comparison._ONE_LADDER down",
)
def test_a_large_float32_loss_whose_small_input_stays_under_the_noise_is_soon_undecided():
    func = only_narrow(lambda x, b: x.square().sum() + 1e-3 * b.sum())
    assert outcome(func, (single(20_000), single(3)), evaluations=130) == "precision"


@catches(
    "probes of single inputs off",
    "blocks of rows off",
    "bound.MOST_PROBES up",
    "blocks._MOST_PROBES up",
    "blocks._MOST_PROBES down",
    "blocks._PIECES up",
    "blocks._PIECES down",
    "careful._MOST_SEARCHES up",
)
def test_a_few_approximate_entries_cost_a_long_output_no_sweep():
    func, inputs = lambda w, x: (rough(w).sin() + x[:4], x.sin()), (leaf(4), leaf(1500))
    assert outcome(func, inputs, evaluations=240, backward_passes=400) == "pass"


@catches(
    "probes off",
    "bound.MOST_PROBES down",
    "quick._SECOND_TURN up",
)
def test_everyday_functions_take_a_few_probes():
    func, x = lambda x: x.relu().sum(), leaf(3000)
    assert outcome(func, x, max_jacobian_entries=0, evaluations=15) == "pass"
    func, x = lambda x: x.square().mean(), leaf(3000)
    assert outcome(func, x, max_jacobian_entries=0, evaluations=11) == "pass"
    assert outcome(*WORKLOADS["matmul"](10_000), evaluations=13) == "pass"


@catches(
    "ladder._CLEAR_AMONG_MANY down",
    "ladder._REACHES down",
    "quick._MOST_AMONG_KINKS down",
    "steps._STRIDE up",
    "steps._BLURRED down",
    "steps._NARROWEST up",
    "steps._COARSEST_GRAIN down",
    "steps._NARROWEST down",
    "difference._FEW_ROUNDED down",
)
def test_a_sort_of_close_values_is_probed_between_its_kinks():
    assert outcome(sort, around(0.5, 1e-3, 3000), max_jacobian_entries=0, evaluations=35) == "pass"
    assert outcome(sort, around(3e4, 1, 3000), evaluations=30) == "pass"
    assert outcome(sort, around(3e3, 1, 10_000), evaluations=30) == "pass"
    assert outcome(sort, around(3, 1e-3, 10_000), evaluations=40) == "pass"
    assert outcome(sort, leaf(100_000), evaluations=40) == "pass"
    assert outcome(sort, leaf(100_000, seed=2), evaluations=14) == "pass"
    assert outcome(sort, around(0, 1e-2, 1000, seed=1), evaluations=20) == "pass"


@catches(
    "precision.TORCH_STEP down",
    "stencils._BREAK down",
    "stencils.ONE_SIDE.misfit_gain down",
    "stencils.ONE_SIDE.noise_gain down",
    "modes._BAND down",
    "groups._SIZES up",
    "comparison._SHORT_SWEEP up",
    "precision.float64.dense_reach down",
    "comparison._MOST_ROWS down",
)
def test_a_logarithm_of_many_tiny_values_needs_no_sweep():
    func, x = torch.log, around(6e-6, 3e-6, 2000)
    assert outcome(func, x, evaluations=95, backward_passes=95) == "pass"
    assert outcome(torch.log, around(5e-5, 4.8e-5, 2000), evaluations=500) == "pass"
    assert outcome(torch.log, around(1e-5, 9e-6, 2000), evaluations=600) == "pass"


@catches(
    "steps._WIDEST down",
)
def test_terms_that_cancel_take_wider_probes_in_one_turn():
    func, x = lambda x: x.sin() + 1e3 - 1e3, leaf(3000)
    assert outcome(func, x, max_jacobian_entries=0, evaluations=35) == "pass"


@catches(
    "precision.float64.dense_reach up",
    "ladder.RUNG up",
    "bound.MISS down",
    "careful._MOST_ROUNDS down",
    "comparison._ONE_SEARCH up",
    "precision.float64.aim up",
    "careful._PROMISING down",
)
def test_ladders_prove_a_function_with_one_near_kink():
    func, x = lambda x: (x - 0.5).abs(), starting_with([0.5 + 1e-10], 600)
    assert outcome(func, x, evaluations=150) == "pass"

    def func(x):
        return 1e-4 * torch.cat([(x[:1] - 0.5).abs(), x.sin() + 100])

    assert outcome(func, starting_with([0.5 + 1e-9], 600), evaluations=850) == "pass"


@catches(
    "bound.FAIR down",
    "tolerance.UNFELT down",
    "comparison._TWO_PROBES up",
    "sizes._CLEAR down",
    "groups._UNDER_THE_NOISE up",
)
def test_a_constant_function_passes_soon():
    assert outcome(lambda x: x.softmax(0).sum(), leaf(12), evaluations=40) == "pass"
    assert outcome(only_narrow(lambda x: x.softmax(0).sum()), single(12), evaluations=110) == "pass"


@catches(
    "modes._BLOCK_NOISE up",
    "modes._MOST_BLOCKS up",
    "modes._MOST_BLOCKS down",
    "modes._BAND up",
)
def test_a_gross_fault_among_float32_kinks_and_poles_is_confirmed():
    func, x = only_narrow(off_by(1.1, lambda x: sawtooth(x, 30) + 10)), single(3000, seed=2)
    found = outcome(func, x, fast_mode=True, max_jacobian_entries=0, evaluations=300)
    assert found == "wrong_gradient"
    func = only_narrow(off_by(-1, lambda x: 1e7 * x.tan(), slice(None, None, 2)))
    x = single(3000, seed=2)
    found = outcome(func, x, fast_mode=True, max_jacobian_entries=0, evaluations=190)
    assert found == "wrong_gradient"


@catches(
    "the full Jacobian off",
    "comparison._TWO_PROBES down",
    "comparison._ONE_SEARCH down",
)
def test_a_tiny_function_costs_little_more_than_its_jacobian():
    assert outcome(lambda x: stairs(x, 1e-9).sin(), leaf(3), evaluations=15) == "pass"
    assert outcome(lambda x: x.sin() + 1e4, leaf(6, seed=1), atol=1e-8, evaluations=40) == "pass"
    assert outcome(torch.log, around(1e8, 5e7, 10), evaluations=150) == "pass"


@catches(
    "probes within the tolerance off",
    "precision.float64.first_reach up",
    "ladder.UNDER_A_STAIR down",
    "linearity._LEFT_BEHIND up",
)
def test_a_gradient_within_rtol_is_proven_by_probes():
    func, x = off_by(1.0005, torch.sin), leaf(3000)
    assert outcome(func, x, max_jacobian_entries=0, evaluations=20) == "pass"
    func, x = lambda x: rounded_backward(x).sin().sum(), leaf(3000)
    assert outcome(func, x, max_jacobian_entries=0, evaluations=160) == "pass"


@catches(
    "forecast._LONG_SUM up",
    "steps._MOST_SPOILED down",
)
def test_probes_find_the_step_that_suits_the_curvature():
    assert outcome(lambda x: (6 * x).sin() + 3, leaf(400), atol=1e-8, evaluations=220) == "pass"
    func, x = lambda x: (100 * x).sin(), leaf(3000)
    assert outcome(func, x, max_jacobian_entries=0, evaluations=30) == "pass"
    assert outcome(lambda x: x.tan() + 10, leaf(200, seed=3), evaluations=90) == "pass"
    func, x = lambda x: (12 * noisy(x, 1e-12)).sin(), around(3, 1, 200)
    assert outcome(func, x, check_backward_ad=False, evaluations=130) == "pass"


@catches(
    "the linearity test off",
    "linearity._SPARSE up",
    "linearity._SPARSE down",
    "probes in pieces off",
    "linearity._PERIOD down",
)
def test_a_fault_for_sparse_grad_outputs_alone_is_found():
    assert outcome(only_narrow(if_sparse(lambda g: 2 * g)), single(30)) == "wrong_gradient"
    assert outcome(if_sparse(lambda g: 2 * g), leaf(30)) == "wrong_gradient"
    func, x = if_sparse(lambda g: g * (torch.arange(41, device=g.device) != 39)), leaf(8, 41)
    assert outcome(func, x) == "wrong_gradient"


@catches(
    "linearity._NUDGES up",
    "sizes._MOST up",
)
def test_a_backward_that_treats_signs_apart_fails_soon():
    func, x = only_narrow(backward_through(torch.abs)), single(30)
    assert outcome(func, x, backward_passes=25) == "wrong_gradient"
    func = only_narrow(
        lambda x: backward_through(lambda g: g.where(g > 0, 1.05 * g))(x.sin().sum())
    )
    assert outcome(func, single(30), evaluations=240) == "wrong_gradient"


@catches(
    "precision.MARGIN up",
    "precision.float64.widest_reach up",
    "the second turn off",
    "sweep._BLOCK up",
)
def test_a_wrong_entry_of_a_small_function_is_found_soon():
    assert outcome(off_by(2, torch.sin, -1), leaf(3), evaluations=120) == "wrong_gradient"
    func, x = off_by(2, torch.sin, 0), starting_with([3e-6], 100)
    assert outcome(func, x, evaluations=210) == "wrong_gradient"


@catches("linearity._NUDGE up", "tolerance.REORDERED up")
def test_mild_clipping_of_the_gradient_is_found():
    func, x = backward_through(lambda g: g / (g.norm() / 3).clamp(min=1)), leaf(20)
    assert outcome(func, x) == "wrong_gradient"


@catches("units._WEAKEST up", "tolerance.FAINT up")
def test_a_faint_input_without_a_gradient_is_found():
    def func(a, b):
        return 1e-3 * (a.sin() + 1e-6 * b.detach().sin())

    assert outcome(func, (leaf(300), leaf(1, seed=1)), evaluations=240) == "wrong_gradient"
    func, inputs = lambda a, b: a.sin() + 2e-6 * b.detach().sin(), (leaf(30), leaf(30, seed=1))
    assert outcome(func, inputs) == "wrong_gradient"


@catches("guessing off", "line._SHEER up", "homing.ZOOM down", "homing.ZOOM up")
def test_a_wrong_entry_among_many_is_guessed():
    func, x = off_by(2, torch.tan, slice(None, None, 2)), leaf(3000, seed=2)
    found = outcome(func, x, check_backward_ad=False, max_jacobian_entries=0, evaluations=210)
    assert found == "wrong_gradient"
    func, x = off_by(2, torch.square), leaf(12_000, seed=1)
    assert outcome(func, x, max_jacobian_entries=0, backward_passes=30) == "wrong_gradient"
    func, x = with_entries(lambda x: x * x, {(5, 90_000): 1.0}), around(3, 1, 100_000)
    assert outcome(func, x, backward_passes=30) == "wrong_gradient"


@catches("blocks._MOST_JUDGED down", "careful._PROMISING up")
def test_a_few_kinks_cost_a_long_output_no_sweep():
    def func(w, x):
        return (w - 0.5).abs(), x.sin()

    inputs = (leaf_of([0.5 + 1e-9] * 2 + [0.5]), leaf(1500))
    assert outcome(func, inputs, backward_passes=180, evaluations=700) == "pass"


@catches("locate._SHARPNESS up", "locate._SHARPNESS down")
def test_a_fault_among_crowded_kinks_is_found():
    func, x = off_by(0, sort), around(0.5, 1e-3, 3000)
    assert outcome(func, x, max_jacobian_entries=0, evaluations=950) == "wrong_gradient"


@catches(
    "comparison._LONG_SWEEP down",
    "comparison._MOST_ROWS up",
    "comparison._SHORT_SWEEP down",
    "comparison._ONE_LADDER up",
)
def test_a_short_sweep_finds_what_noise_would_excuse():
    func, x = with_entries(lambda x: 1e9 * x.sin(), {(3, 150): 3e-5}), leaf(400)
    assert outcome(func, x) != "pass"
    func, x = with_entries(lambda x: rough(x).sin(), {(3, 50): 3e-5}), leaf(60)
    assert outcome(func, x, fast_mode=True) == "wrong_gradient"
    func, x = with_entries(lambda x: x.float().sin().double(), {(0, 1): 3e-5}), leaf(8)
    assert outcome(func, x) == "wrong_gradient"


@catches("units._ALIKE up", "units._WEAKEST down", "units._PROVABLE down")
def test_outputs_of_unlike_sizes_take_a_few_probes():
    def beside(loud, share):
        return lambda a, b: (loud(a), share * b.sin()), (leaf(3000), leaf(300, seed=1))

    assert outcome(*beside(lambda a: 1e-2 * a.sin() + 0.1 - 0.1, 1e-4), evaluations=20) == "pass"
    assert outcome(*beside(lambda a: 1e-2 * (30 * a).sin() / 30, 1e-6), evaluations=40) == "pass"
    assert outcome(*beside(lambda a: 1e-4 * a.sin() + 1e-2, 4e-7), evaluations=13) == "pass"


@catches("tolerance.REORDERED down", "careful._APPROXIMATION down")
def test_rounding_in_a_backward_pass_starts_no_long_search():
    func, x = only_narrow(backward_through(lambda g: (g + 1e3) - 1e3)), single(30)
    assert outcome(func, x, evaluations=70) == "pass"
    func, x = only_narrow(lambda x: 1e7 * stairs(x, 1e-6).sin()), around(0, 0.02, 12, torch.float32)
    assert outcome(func, x, evaluations=85) == "pass"
    assert outcome(lambda x: rounded_backward(x).sin(), leaf(8000), evaluations=350) == "pass"


@catches("vacuity._FEW down")
def test_one_clear_entry_among_faint_ones_is_not_vacuous():
    def func(x):
        return torch.stack([9e-6 * x[0] + 9e-6 * x[1], 1.1e-5 * x[2], 9e-6 * x[0] - 9e-6 * x[1]])

    assert outcome(func, leaf(4), atol=1e-5, check_nonzero_grad=True, evaluations=45) == "pass"


@catches("sizes._FEW_ROWS down", "tolerance.OWN_ROUNDING down")
def test_an_error_that_is_faint_beside_the_other_entries_passes():
    func = with_entries(lambda x: 1e-3 * x[1:].sin().sum(0, keepdim=True), {(0, 0): 1e-7})
    assert outcome(func, leaf(6, seed=4)) == "pass"
    func, inputs = lambda a, b: a.sin() + 2e-8 * b.detach().sin(), (leaf(30), leaf(30, seed=1))
    assert outcome(func, inputs) == "pass"
    func, x = lambda x: (x.sin(), with_entries(lambda x: 1e-14 * x, {(0, 1): 3e-14})(x)), leaf(5)
    assert outcome(func, x) == "pass"


@catches(
    "tolerance.GROSS up", "tolerance.SCALED up", "tolerance.UNFELT up", "tolerance.OWN_ROUNDING up"
)
def test_a_gross_error_in_a_tiny_gradient_is_wrong():
    assert outcome(off_by(1.1, torch.log), around(1e8, 5e7, 10)) == "wrong_gradient"
    func, x = with_entries(lambda x: 1e-3 * x.sin(), {(0, 1): 3e-6}), leaf(12)
    assert outcome(func, x) == "wrong_gradient"
    assert outcome(lambda x: 1 + 3e-8 * scaled_gradient(x, 2), leaf(12)) == "wrong_gradient"
    assert outcome(lambda x: 1e-11 * stairs(x, 1), leaf(6)) == "wrong_gradient"


@catches("comparison._FEW_ROWS up")
def test_many_rows_of_an_approximate_gradient_are_not_computed_one_by_one():
    func, x = lambda x: rough(x).view(700, -1).sum(1), leaf(2100)
    assert outcome(func, x, fast_mode=True, backward_passes=70) == "pass"


@catches("groups._RESIDUE down")
def test_an_input_that_cancels_in_float32_needs_no_sweep():
    func, inputs = only_narrow(lambda x, b: (x + b).softmax(1)), (single(3, 200), single(3, 1))
    assert outcome(func, inputs, backward_passes=40) == "pass"


@catches("groups._UNDER_THE_NOISE down")
def test_a_fault_in_the_last_digits_of_float32_does_not_pass():
    assert outcome(only_narrow(off_by(2, lambda x: 1 + 1e-6 * x.sin())), single(3)) != "pass"


@catches("hearing._MOST_ACCUSED down")
def test_a_rounded_row_hides_no_wrong_one():
    def func(x):
        return torch.cat([1e4 * unseen(lambda x: 1 + 0.01 * x.sin())(x), scaled_gradient(x, 2)])

    assert outcome(func, leaf(1)) == "wrong_gradient"


@catches("modes.QUIET down", "careful._NEGLIGIBLE up", "careful._SHARP up")
def test_one_wrong_entry_among_thousands_is_found_without_a_sweep():
    func, x = off_by(-1, lambda x: x.softmax(0), -1), around(3, 1, 3000)
    assert outcome(func, x, max_jacobian_entries=0) == "wrong_gradient"
    func, x = with_entries(torch.relu, {(700, 1900): 2e-5}), leaf(3000)
    assert outcome(func, x, evaluations=200) == "wrong_gradient"
    func = with_entries(lambda x: 1e4 * x[1:].sin().sum(0, keepdim=True), {(0, 0): 2e-5})
    assert outcome(func, around(3, 1, 3000), max_jacobian_entries=0) != "pass"


@catches("careful._LOUD_ROW up", "comparison._LONG_SWEEP up")
def test_loud_functions_pass_within_their_noise_without_a_sweep():
    func, x = only_narrow(lambda x: 1e3 * x.tanh().mul(4).exp()), single(200, seed=1)
    assert outcome(func, x, fast_mode=True, evaluations=90) == "pass"
    assert outcome(lambda x: x.sin().sum() + 1e9, leaf(9000), evaluations=200) == "pass"
    assert outcome(lambda x: 1e9 * x.sin(), leaf(6000), evaluations=180) == "pass"


@catches("hearing._EXCUSED up", "hearing._EXCUSED down")
def test_a_corner_excuses_a_gradient_as_far_as_it_is_wide():
    assert outcome(off_by(0, lambda x: x + 0.01 * x.abs()), leaf_of([0.0])) == "wrong_gradient"
    assert outcome(with_entries(torch.abs, {(0, 0): 0.5}), leaf_of([0.0])) == "kink"


@catches("sizes._CLEAR up", "precision.float32.felt_up_to up", "groups._KINKED down")
def test_a_fault_that_is_faint_in_float32_is_found():
    func, x = only_narrow(off_by(2, lambda x: 1e-7 * (x.sin() + 1e4))), single(30)
    assert outcome(func, x, evaluations=350) == "wrong_gradient"
    func = only_narrow(lambda x, b: x.square().sum() + 3e-3 * scaled_gradient(b, 0).square().sum())
    assert outcome(func, (single(2000), single(3))) == "wrong_gradient"
    func, x = only_narrow(off_by(1.1, lambda x: x.softmax(0) + 10, -1)), single(200, seed=3)
    assert outcome(func, x) == "wrong_gradient"
    assert outcome(func, single(200, seed=1)) == "wrong_gradient"


@catches("comparison._HEADROOM down")
def test_a_gradient_near_the_limit_of_float16_is_not_accused():
    assert outcome(lambda x: 4e4 * x * gate(x, torch.float16), leaf(8)) != "wrong_gradient"


@catches("hearing._MOST_ACCUSED up", "sweep._MOST_UNDECIDED up")
def test_entries_that_stay_undecided_are_not_all_examined():
    func, x = lambda x: stairs(x + torch.linspace(0, 1, 40, dtype=x.dtype), 1e-4), leaf(1)
    assert outcome(func, x, evaluations=450) != "wrong_gradient"
    assert outcome(torch.relu, leaf_of([0.0] * 60), evaluations=2000) == "kink"


@catches("vacuity._FEW up")
def test_a_vacuous_check_does_not_try_each_of_many_inputs():
    func, x = lambda x: 1e-7 * x, leaf(1000)
    assert outcome(func, x, atol=1e-5, check_nonzero_grad=True, evaluations=3000) == "vacuous"


@catches("judge._MOST_ROWS down")
def test_the_rows_of_one_input_share_their_ladders():
    func, x = lambda x: (x - 0.5).abs().expand(5000), leaf_of([0.5 + 1e-9])
    assert outcome(func, x, check_backward_ad=False, evaluations=130) == "pass"


@catches("sweep._MOST_UNDECIDED down")
def test_kinks_hide_no_wrong_entry_that_comes_after_them():
    faulty = with_entries(torch.relu, {(2, 2): 1.0})
    assert outcome(faulty, leaf_of([0.0, 0.0, 2])) == "wrong_gradient"


@catches("locate._CONCENTRATED up", "locate._CONCENTRATED down")
def test_the_region_that_is_named_is_the_faulty_one():
    loss = off_by(0, lambda x: (x + 30).square().mean(), slice(12_288, None))
    error = failure_of(only_narrow(loss), around(0.5, 0.4, 16_384, torch.float32))
    assert error.region == (slice(12_288, 16_384),)


@catches("quick._KEPT down")
def test_forward_mode_shares_the_differences_of_reverse_mode():
    def plain_evaluations(**options):
        tangents = []

        def func(x):
            tangents.append(forward_ad.unpack_dual(x).tangent)
            return x.sin()

        assert outcome(func, leaf(300), **options) == "pass"
        return sum(each is None for each in tangents)

    assert plain_evaluations(check_forward_ad=True) <= plain_evaluations()


def test_a_wider_step_is_taken_only_where_it_saves_probes():
    assert outcome(lambda x: x.sin() + 10, leaf(300), evaluations=10) == "pass"
    assert outcome(*WORKLOADS["norm"](30_000), backward_passes=11) == "pass"


@catches("sizes._ROUGHLY down")
def test_the_size_of_the_entries_is_measured_only_roughly():
    assert outcome(lambda x: stairs(x, 1e-6).abs().log() + 1e5, leaf(2), evaluations=105) == "pass"


@catches("dense._SPARED down")
def test_kinks_spare_an_input_near_an_edge_its_own_turn():
    func, inputs = lambda x, b: sawtooth(x + b, 1e4), (leaf(3000), leaf_of([1e-3]))
    assert outcome(func, inputs, max_jacobian_entries=0, evaluations=180) == "pass"


@catches("steps._BLURRED down", "forecast._LONG_SUM down", "steps._UNLUCKY up")
def test_a_small_network_is_probed_between_its_kinks():
    assert outcome(*WORKLOADS["pooling_network"](3000), evaluations=30) == "pass"
    assert outcome(*WORKLOADS["relu_network"](30_000), evaluations=30) == "pass"


@catches(
    "forecast._LONG_SUM up",
    "forecast._MISJUDGED_SECOND down",
    "steps._SECOND_TURN down",
)
def test_rounding_is_told_from_curvature():
    assert outcome(lambda x: x.sin() + 1e4, leaf(300, seed=2), evaluations=22) == "pass"
    assert outcome(lambda x: x.sin() + 1e3 - 1e3, leaf(3000), evaluations=20) == "pass"


@catches(
    "steps._WIDEST down",
    "steps._SECOND_TURN up",
    "steps._UNLUCKY down",
    "difference._APART up",
    "difference._STEEPENING down",
    "forecast._MISJUDGED_FOURTH down",
)
def test_a_tight_tolerance_gets_the_step_at_which_both_errors_balance():
    tight = {"atol": 1e-8, "max_jacobian_entries": 0}
    assert outcome(lambda x: x @ x, leaf(60, 60, seed=1), **tight, evaluations=12) == "pass"
    assert outcome(torch.tanh, leaf(30_000, seed=1), **tight, evaluations=30) == "pass"
    assert outcome(torch.tanh, leaf(30_000, seed=2), **tight, evaluations=35) == "pass"
    assert outcome(lambda x: (2 * x).exp(), leaf(300, seed=1), **tight, evaluations=90) == "pass"
    func, x = lambda x: (6 * x).sin() + 3, leaf(400, seed=2)
    assert outcome(func, x, **tight, evaluations=60) == "pass"
    assert outcome(lambda x: (100 * x).sin(), x, **tight, evaluations=45) == "pass"


@catches("linearity._LEFT_BEHIND up")
def test_only_strict_tries_a_grad_output_beyond_one():
    func = backward_through(lambda g: g.clamp(-2, 2))
    assert outcome(func, leaf(30)) == "pass"
    assert outcome(func, leaf(30), check_linearity=True) == "wrong_gradient"


@catches("dense._MOST_TERMS up", "dense._MOST_TERMS down")
def test_float32_takes_one_turn_unless_its_rows_are_long_sums():
    assert outcome(only_narrow(lambda x: x.sin().sum(1)), single(30, 8), evaluations=25) == "pass"
    func = only_narrow(off_by(0, lambda x: x.relu().mean(), slice(2900, None)))
    assert outcome(func, single(3000, seed=1), evaluations=160) == "wrong_gradient"


@catches("groups._HELD_BACK down")
def test_poles_in_a_float32_sum_hide_no_fault_of_another_input_near_an_edge():
    for size, factor in ((30, 1.3), (3000, -1)):
        x = around(2, 1.9, size, torch.float32).detach()
        x[: size // 10], x[-1] = torch.logspace(-4, -1, size // 10), 0.997
        func = only_narrow(off_by(factor, lambda x: x.log().sum(), -1))
        assert outcome(func, x.requires_grad_()) == "wrong_gradient"
        assert outcome(only_narrow(lambda x: x.log().sum()), x) == "pass"
