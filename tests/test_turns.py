import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import gradconf
from gradconf import gradcheck
from tests.functions import custom, leaf, wrong_jvp


def _passes_without_forward_mode():
    return gradcheck(wrong_jvp, leaf(2), raise_exception=False)


def test_a_check_that_a_backward_pass_waits_for_goes_ahead_in_its_scope():
    verdicts = []

    def backward(x, g):
        if not verdicts:
            thread = threading.Thread(
                target=lambda: verdicts.append(_passes_without_forward_mode()), daemon=True
            )
            thread.start()
            thread.join(20)
        return -g

    with gradconf.settings(strict=False), gradconf.enable("forward_ad"):
        assert gradcheck(custom(torch.neg, backward), leaf(2), check_forward_ad=False)
    assert verdicts == [False]


def test_backward_passes_stay_on_the_thread_of_the_check():
    seen = set()
    func = custom(torch.neg, lambda x, g: seen.add(torch._C._is_multithreading_enabled()) or -g)
    assert gradcheck(func, leaf(2))
    assert seen == {False} and torch._C._is_multithreading_enabled()


def test_a_device_thread_sees_the_blocks_around_the_users_backward():
    """Torch copies its thread-local state to such a thread, and the stand-in does so by hand."""
    handed = []

    def backward(x, g):
        if torch._C._is_key_in_tls("context"):
            handed.append(torch._C._get_obj_in_tls("context"))
        return -g

    def on_the_device(context):
        torch._C._stash_obj_in_tls("context", context)
        try:
            return _passes_without_forward_mode()
        finally:
            torch._C._remove_obj_from_tls("context")

    with ThreadPoolExecutor(1) as device, gradconf.enable("forward_ad"):
        custom(torch.neg, backward)(leaf(2)).sum().backward()
        assert handed or torch.__version__ < "2.13"
        for context in handed:
            assert isinstance(context, contextvars.Context)
            assert not device.submit(on_the_device, context).result()
        assert device.submit(_passes_without_forward_mode).result()
