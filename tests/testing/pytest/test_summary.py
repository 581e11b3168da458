from pathlib import Path
from xml.etree import ElementTree

import pytest

REPORTED = """
    @gradconf.broken("forward_ad", reason="nobody wrote the jvp")
    def test_known(): gradcheck(sine_without_jvp, leaf(2))
    @gradconf.crashes("forward_ad", reason="segfault")
    def test_crash(): gradcheck(sine, leaf(2))
    @gradconf.disable("forward_ad")
    def test_off(): gradcheck(sine, leaf(2))
    def test_wrong(): gradcheck(wrong_jvp, leaf(2))
    def test_right(): gradcheck(sine, leaf(2)); gradcheck(sine, leaf(3))
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_the_summary_and_junit_give_the_same_facts(suite, workers):
    options = (f"-n{workers}", "--junitxml=out.xml")
    result = suite(REPORTED, *options, table="strict = true", apart=workers > 0)
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.re_match_lines(
        [
            r"check +passed +failed +disabled +broken +crashing$",
            r"forward_ad +2 +1 +1 +1 +1$",
            r"  forward_ad broken: nobody wrote the jvp \(1 test\)",
            r"  forward_ad crashes: segfault",
            r"slowest checks:",
        ]
    )
    xml = Path("out.xml").read_text()
    assert 'name="gradconf.forward_ad.passed" value="2"' in xml and "nobody wrote the jvp" in xml


def properties_in(path, holder):
    found = ElementTree.parse(path).findall(f".//{holder}/properties/property")
    return [(each.get("name"), each.get("value")) for each in found]


@pytest.mark.parametrize("family", ["xunit2", "xunit1"])
def test_each_family_of_junit_gets_the_properties_without_a_warning(suite, family):
    options = ("--junitxml=out.xml", "-o", f"junit_family={family}")
    result = suite("\n    def test(): gradcheck(sine, leaf(2))", *options)
    result.stdout.no_fnmatch_line("*incompatible with junit_family*")
    assert ("gradconf.backward_ad.passed", "1") in properties_in("out.xml", "testcase")


def test_why_a_check_was_slow_and_how_many_passes_were_within_noise(suite):
    code = """
    from gradconf.config.stack import running_test
    from gradconf.policy.gates import Gates
    def test():
        for noisy in (True, False):
            gates = Gates(running_test(), [])
            gates.note_verdict("backward_ad", "probes", 6, noisy)
            gates.note_verdict("backward_ad", "the full Jacobian", 600, noisy)
            gates.record("backward_ad", None, 2.0)
    """
    suite(code, "--junitxml=out.xml").stdout.fnmatch_lines(
        [
            "passes that agreed only within the noise*",
            "  backward_ad: 1 of 2",
            "  4.00s backward_ad in test_it.py::test: the full Jacobian, 1,212 evaluations",
        ]
    )
    assert ("gradconf.backward_ad.within_noise", "1") in properties_in("out.xml", "testcase")


def test_only_the_last_attempt_at_a_test_counts(suite, write):
    rerun = """
    from _pytest.runner import runtestprotocol
    def pytest_runtest_protocol(item, nextitem):
        return [runtestprotocol(item, nextitem=nextitem) for attempt in range(2)]
    """
    write("conftest.py", rerun)
    result = suite("\n    def test(): gradcheck(sine, leaf(2))", "--junitxml=out.xml")
    result.stdout.re_match_lines(["check +passed$", "backward_ad +1$"])
    last = ElementTree.parse("out.xml").findall(".//testcase")[-1]
    assert len(last.findall(".//property[@name='gradconf.backward_ad.passed']")) == 1


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        ("strict = true", (), "until it has adopt = true"),
        ("strict = true", ("-n1",), "until it has adopt = true"),
        ("adopt = true", ("-k", "other"), "adopt is on, but none"),
        ("strict = true", ("--gradconf-adopt",), None),
        ("strict = true", ("--collect-only",), None),
        ("audit_allow = []", (), None),
    ],
)
def test_a_table_that_governs_no_check_says_so(suite, table, options, words):
    code = """
    import torch
    def test_torchs(): torch.autograd.gradcheck(sine, leaf(2))
    def test_other(): pass
    """
    result = suite(code, "--junitxml=out.xml", *options, table=table, apart="-n1" in options)
    said = [line for line in result.outlines if "governed no check" in line]
    assert result.ret == 0 and [words in line for line in said] == [True] * bool(words)
    assert [value for _, value in properties_in("out.xml", "testsuite")] == said


ENTRIES = """approvals = "a.toml"
[[tool.gradconf.broken]]
checks = ["forward_ad"]
reason = "anywhere"
[[tool.gradconf.broken]]
checks = ["forward_ad"]
tests = ["test_it.py::test_one"]
reason = "here"
[[tool.gradconf.broken]]
checks = ["forward_ad"]
tests = ["test_other.py::test*"]
reason = "there"
"""


@pytest.mark.parametrize(
    ("options", "unused"),
    [
        ((), {"anywhere", "here", "there", "(eps=0.001)"}),
        (("test_it.py",), {"here"}),
        (("test_it.py::test_two",), set()),
        (("-k", "two"), set()),
        (("--gradconf-only=backward_ad",), set()),
        (("--gradconf-tier=fast",), {"here"}),
    ],
)
def test_a_partial_run_judges_only_the_entries_that_it_covers(suite, write, options, unused):
    entry = '[[approval]]\ntest = "test_other.py"\n{} = 1e-3\nreason = "r"\napproved_by = "m"\n'
    write("a.toml", 'approvers = ["m"]\n' + entry.format("eps") + entry.format("atol"))
    write("test_other.py", "import gradconf\n@gradconf.slow\ndef test(): pass")
    code = """
    def test_one(): gradcheck(sine, leaf(2))
    def test_two(): gradcheck(sine, leaf(2))
    """
    lines = suite(code, "--gradconf-tier=all", *options, table=ENTRIES).outlines
    listed = [line for line in lines if line.startswith(("  forward_ad", "  test_other"))]
    assert {line.split()[-1] for line in listed} == unused


def test_no_line_is_long(suite):
    patterns = ", ".join(f'"test_it.py::test_number_{n}"' for n in range(100))
    rule = f'[[tool.gradconf.broken]]\nchecks = ["func"]\nreason = "r"\ntests = [{patterns}]'
    code = """
    @pytest.mark.parametrize("text", ["x" * 2000])
    @gradconf.crashes("undefined_grad", reason="why\\n" * 500)
    def test(text): gradcheck(sine, leaf(2))
    """
    result = suite(code, table=rule)
    result.stdout.fnmatch_lines(["  func in test_it.py::test_number_0 and 99 more: r"])
    assert max(map(len, result.outlines)) < 300
