import pytest

from gradconf.cli.main import main

SUITE = """
    import unittest
    class TestIt(unittest.TestCase):
        def test_partly(self):
            for device in ("cpu", "cuda"):
                with self.subTest(device):
                    if device == "cuda": self.skipTest("no device")
        def test_skipped(self): self.skipTest("never")
"""


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest has subtests from version 9")
def test_the_audit_tells_a_skipped_subtest_from_a_skipped_test(pytester, write, capsys):
    write("test_it.py", SUITE)
    pytester.runpytest("--junitxml=a.xml")
    capsys.readouterr()
    assert main(["audit", "a.xml"]) == 1
    assert capsys.readouterr().out.splitlines()[1:] == ["  test_it.py::TestIt::test_skipped: never"]
