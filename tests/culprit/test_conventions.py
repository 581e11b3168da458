import pytest
import torch
from torch import distributions, linalg, nn
from torch.nn import functional

from gradconf import gradcheck, gradgradcheck, watch
from tests.culprit.helpers import culprit_of
from tests.functions import custom, failure_of, leaf, with_entries

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = torch.tensor([0, 2, 1, 2])
slightly_wrong = custom(torch.clone, lambda x, g: 1.05 * g, name="Slight")


def definite(dtype=torch.float64):
    a = leaf(3, 3, dtype=dtype).detach()
    return (a @ a.mH + torch.eye(3)).requires_grad_()


def positive():
    return (leaf(3).detach().abs() + 1).requires_grad_()


def ctc(reduction):
    targets = torch.tensor([[1, 2], [2, 2]])
    return lambda x: functional.ctc_loss(x, targets, (5, 4), (2, 2), reduction=reduction)


def log_probabilities():
    return leaf(5, 2, 3).detach().log_softmax(2).requires_grad_()


def quantised(scale):
    return lambda x: torch.fake_quantize_per_tensor_affine(x, scale, 0, -(2**20), 2**20)


def factor():
    return linalg.cholesky(definite().detach()).requires_grad_()


CASES = [
    ("cholesky", linalg.cholesky, definite),
    ("cholesky", lambda a: linalg.cholesky(a, upper=True), lambda: definite(torch.complex128)),
    ("cholesky", linalg.cholesky, lambda: definite(torch.float32)),
    (
        "cholesky",
        lambda a: distributions.MultivariateNormal(a[0] * 0, a, validate_args=False).entropy(),
        definite,
    ),
    ("eigh", lambda a: linalg.eigh(a).eigenvectors.abs(), definite),
    ("eigvalsh", linalg.eigvalsh, lambda: leaf(3, 3)),
    ("pinv", lambda a: linalg.pinv(a, hermitian=True), definite),
    ("cholesky_inverse", torch.cholesky_inverse, factor),
    ("cholesky_solve", lambda a: torch.cholesky_solve(leaf(3, 2).detach(), a), factor),
    ("ctc_loss", ctc("mean"), log_probabilities),
    ("ctc_loss", ctc("none"), log_probabilities),
    ("embedding", lambda w: functional.embedding(WORDS, w, padding_idx=-1), lambda: leaf(3, 2)),
    ("embedding", lambda w: torch.embedding(w, WORDS, -1, True), lambda: leaf(3, 2)),
    ("fake_quantize", quantised(0.1), lambda: leaf(5)),
    ("fake_quantize", quantised(1e-3), lambda: leaf(5)),
    ("fake_quantize", quantised(0.001), lambda: leaf(5, dtype=torch.float32)),
    ("fake_quantize", quantised(0.1), lambda: leaf(5, dtype=torch.float32)),
    (
        "fake_quantize",
        lambda x: torch.ao.quantization.default_per_channel_weight_fake_quant()(x),
        lambda: leaf(2, 9, dtype=torch.float32),
    ),
    ("Gamma", lambda a: distributions.Gamma(a, a.flip(0)).rsample(), positive),
    ("Beta", lambda a: distributions.Beta(a, 2 * a).rsample((2,)), positive),
    ("Dirichlet", lambda a: distributions.Dirichlet(a).rsample() + torch.rand(3), positive),
    ("gumbel_softmax", lambda x: functional.gumbel_softmax(x, hard=True), lambda: leaf(4)),
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("name", "operator", "make"), CASES)
def test_a_convention_is_no_bug(name, operator, make):
    if name == "cholesky_solve" and torch.__version__ >= (2, 16):
        pytest.skip("its gradient is the plain one now")
    error = failure_of(operator, make())
    assert (error.check, error.cause) == ("backward_ad", "by_design"), error
    assert name in error.culprit and name in str(error)
    assert gradcheck(operator, make(), raise_exception=False) is False


@pytest.mark.parametrize(("name", "operator", "make"), CASES)
@pytest.mark.parametrize("side", ["before", "after"])
def test_a_real_bug_beside_it_is_one(name, operator, make, side):
    def model(x):
        return operator(slightly_wrong(x)) if side == "before" else slightly_wrong(operator(x))

    assert "Slight" in culprit_of(model, make())[0]


def test_a_bug_in_the_triangle_that_is_not_read():
    spoilt = with_entries(torch.clone, {(1, 1): 0.5})
    culprit_of(lambda a: linalg.cholesky(spoilt(a)), definite())


def test_only_the_operator_whose_convention_shows_is_named():
    def model(w):
        rows = functional.embedding(WORDS, w, padding_idx=0)
        return linalg.cholesky(rows @ rows.T + torch.eye(4))

    culprit, lines = culprit_of(model, leaf(3, 2), cause="by_design")
    assert "cholesky" not in culprit and "padding_idx=0" in lines


def test_the_padding_row_of_a_module():
    table = nn.Embedding(3, 2, padding_idx=0).double()
    error = failure_of(table, WORDS, check_parameters=True)
    assert (error.check, error.cause) == ("parameters", "by_design")


def test_the_second_order():
    assert failure_of(linalg.cholesky, definite(), gradgradcheck).cause == "by_design"


def test_a_failure_that_does_not_recur_is_not_put_down_to_a_convention():
    passes = []
    once = custom(torch.clone, lambda x, g: passes.append(0) or g + (len(passes) <= 3))
    error = failure_of(lambda a: linalg.cholesky(once(a + a.T)), definite())
    assert error.cause == "wrong_gradient"


def test_the_remedies_work():
    assert gradcheck(lambda a: linalg.cholesky((a + a.mH) / 2), definite())
    assert gradcheck(lambda a: torch.cholesky_inverse(a.tril()), factor())
    assert gradcheck(lambda x: ctc("mean")(x.log_softmax(2)), log_probabilities())


@pytest.mark.parametrize("before", [lambda x: x.softmax(2), torch.tanh])
def test_a_function_that_gives_ctc_loss_no_log_probabilities_has_a_bug(before):
    error = failure_of(lambda x: ctc("mean")(before(x)), leaf(5, 2, 3))
    assert error.cause == "wrong_gradient" and "ctc_loss" in error.culprit
    assert "no softmax" in str(error) and "Nothing else" not in str(error)


@pytest.mark.parametrize(
    ("before", "make"),
    [(torch.clone, log_probabilities), (lambda x: x.transpose(0, 1), lambda: leaf(2, 5, 3))],
)
def test_only_the_test_gives_ctc_loss_no_log_probabilities(before, make):
    assert failure_of(lambda x: ctc("mean")(before(x)), make()).cause == "by_design"


def wrapped(operator, edit=lambda gradient: gradient):
    def backward(x, g):
        with torch.enable_grad():
            return edit(torch.autograd.grad(operator(x := x.detach().requires_grad_()), x, g)[0])

    return custom(operator, backward, name="Wrapped")


@pytest.mark.parametrize(
    ("name", "operator", "make"), [CASES[n] for n in (0, 4, 6, 7, 9, 11, 13, 14)]
)
def test_a_convention_inside_a_custom_function(name, operator, make):
    error = failure_of(wrapped(operator), make())
    assert error.cause == "by_design" and name in error.culprit
    assert failure_of(wrapped(operator, lambda g: 2 * g), make()).cause == "wrong_gradient"


def test_a_function_that_does_not_share_the_convention_of_what_it_calls():
    exact = wrapped(linalg.cholesky, lambda g: g.tril() + g.tril(-1))
    assert gradcheck(exact, definite())
    assert "Slight" in culprit_of(lambda a: exact(slightly_wrong(a)), definite())[0]
    error = failure_of(lambda a: exact(a) + linalg.eigvalsh(a), definite())
    assert error.cause == "by_design" and "cholesky" not in error.culprit


def test_a_watch_knows_a_convention():
    with watch() as found:
        wrapped(linalg.cholesky)(definite())
    assert "by_design" in str(found) and "wrong_gradient" not in str(found)
