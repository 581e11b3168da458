import pytest

from gradconf.cli.main import main

TESTS = """
    from tests.functions import wrong_sine

    def test_training():
        wrong_sine(sine_without_jvp(leaf(3))).sum().backward()

    def test_gradient():
        assert gradcheck(sine_without_jvp, leaf(3))
"""
WATCH = ("--gradconf-watch", "--junitxml=job.xml")


@pytest.mark.parametrize("workers", [(), ("-n2",)])
def test_the_table_and_the_audit(suite, capsys, workers):
    result = suite(TESTS, *WATCH, *workers, table="", apart=bool(workers))
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(
        [
            "*= gradconf watch =*",
            "WrongSine *functions.py:* backward_ad: wrong_gradient  no gradcheck *1",
            "NoJvp *functions.py:* forward_ad: unsupported      gradcheck *2",
        ]
    )
    capsys.readouterr()
    assert main(["audit", "job.xml"]) == 1
    printed = capsys.readouterr().out
    assert '"WrongSine:backward_ad"' in printed and "NoJvp" not in printed


@pytest.mark.parametrize(
    ("entries", "status", "said"),
    [
        ('"WrongSine"', 0, "clean"),
        ('" WrongSine : Backward_AD"', 0, "clean"),
        ('"WrongSine:mutation"', 1, "faults that the watch found"),
        ('["WrongSine", "ns::gone"]', 1, "unused entries of watch_allow (1):\n  ns::gone"),
    ],
)
def test_accepting_a_finding(suite, capsys, entries, status, said):
    result = suite(TESTS, *WATCH, table=f"watch_allow = {entries}")
    assert ("accepted" in result.stdout.str()) == ("mutation" not in entries)
    capsys.readouterr()
    assert main(["audit", "job.xml"]) == status
    assert said in capsys.readouterr().out


def test_an_entry_is_not_unused_where_nothing_watched(suite):
    result = suite(TESTS, "--junitxml=job.xml", table='watch_allow = "WrongSine"')
    assert "gradconf watch" not in result.stdout.str() and main(["audit", "job.xml"]) == 0


def test_a_misspelt_check_is_refused(suite):
    result = suite(TESTS, table='watch_allow = "WrongSine:backward"')
    result.stderr.fnmatch_lines(["*watch_allow: unknown check 'backward'*"])
