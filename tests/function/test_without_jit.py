import subprocess
import sys


def test_forward_mode_in_a_suite_that_turns_the_jit_off():
    code = (
        "import torch, gradconf\n"
        "torch.jit._state.disable()\n"
        "x = torch.ones(2, dtype=torch.float64, requires_grad=True)\n"
        "assert gradconf.gradcheck(torch.sin, x, check_forward_ad=True)\n"
        "assert not torch.jit._state._enabled"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
