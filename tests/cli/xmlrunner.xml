<?xml version="1.0" encoding="UTF-8"?>
<!-- Written by unittest-xml-reporting 4.0.0. Tracebacks and absolute paths are cut. -->
<testsuites>
	<testsuite name="suite.test_it.TestIt-20270102092236" tests="6" file="suite/test_it.py" time="0.001" timestamp="2027-01-02T09:22:36" failures="1" errors="0" skipped="4">
		<testcase classname="suite.test_it.TestIt" name="test_ok" time="0.000" timestamp="2027-01-02T09:22:36" file="suite/test_it.py" line="19"/>
		<testcase classname="suite.test_it.TestIt" name="test_fail (n=1)" time="0.000" timestamp="2027-01-02T09:22:36" file="suite/test_it.py" line="20">
			<failure type="AssertionError" message=""></failure>
		</testcase>
		<testcase classname="suite.test_it.TestIt" name="test_body" time="0.000" timestamp="2027-01-02T09:22:36" file="suite/test_it.py" line="14">
			<skipped type="skip" message="body"/>
		</testcase>
		<testcase classname="suite.test_it.TestIt" name="test_deco" time="0.000" timestamp="2027-01-02T09:22:36" file="suite/test_it.py" line="15">
			<skipped type="skip" message="deco"/>
		</testcase>
		<testcase classname="suite.test_it.TestIt" name="test_then" time="0.000" timestamp="2027-01-02T09:22:36" file="suite/test_it.py" line="11">
			<skipped type="skip" message="whole"/>
		</testcase>
		<testcase classname="suite.test_it.TestIt" name="test_x" time="0.000" timestamp="2027-01-02T09:22:36" file="suite/test_it.py" line="17">
			<skipped type="XFAIL" message="expected failure: (&lt;class 'AssertionError'&gt;, AssertionError(), &lt;traceback object at 0x7f87999b6480&gt;)"/>
		</testcase>
	</testsuite>
	<testsuite name="unittest.loader._FailedTest-20270102092236" tests="1" file="unittest/loader.py" time="0.002" timestamp="2027-01-02T09:22:36" failures="0" errors="1" skipped="0">
		<testcase classname="unittest.loader._FailedTest.suite" name="test_bad" time="0.002" timestamp="2027-01-02T09:22:36" file="unittest/loader.py" line="33">
			<error type="ImportError" message="Failed to import test module: suite.test_bad"></error>
		</testcase>
	</testsuite>
	<testsuite name="unittest.suite._ErrorHolder-20270102092236" tests="3" file="unittest/suite.py" time="0.000" timestamp="0001-01-01T00:00:00" failures="0" errors="1" skipped="2">
		<testcase classname="" name="setUpClass (suite.test_it.TestErr)" time="0.000" timestamp="0001-01-01T00:00:00" file="unittest/loader.py" line="33">
			<error type="ValueError" message="cls"></error>
		</testcase>
		<testcase classname="" name="setUpClass (suite.test_it.TestCls)" time="0.000" timestamp="0001-01-01T00:00:00" file="unittest/loader.py" line="33">
			<skipped type="skip" message="cls"/>
		</testcase>
		<testcase classname="" name="setUpModule (suite.test_mod)" time="0.000" timestamp="0001-01-01T00:00:00" file="suite/test_it.py" line="17">
			<skipped type="skip" message="m"/>
		</testcase>
	</testsuite>
	<testsuite name="unittest.case._SubTest-20270102092236" tests="4" file="unittest/case.py" time="0.000" timestamp="2027-01-02T09:22:36" failures="0" errors="0" skipped="4">
		<testcase classname="suite.test_it.TestIt" name="test_all (n=0)" time="0.000" timestamp="0001-01-01T00:00:00" file="suite/test_it.py" line="7">
			<skipped type="skip" message="sub"/>
		</testcase>
		<testcase classname="suite.test_it.TestIt" name="test_all (n=1)" time="0.000" timestamp="2027-01-02T09:22:36" file="suite/test_it.py" line="7">
			<skipped type="skip" message="sub"/>
		</testcase>
		<testcase classname="suite.test_it.TestIt" name="test_some (n=1, x=0.5)" time="0.000" timestamp="2027-01-02T09:22:36" file="suite/test_it.py" line="3">
			<skipped type="skip" message="sub"/>
		</testcase>
		<testcase classname="suite.test_it.TestIt" name="test_then [m]" time="0.000" timestamp="0001-01-01T00:00:00" file="suite/test_it.py" line="11">
			<skipped type="skip" message="sub"/>
		</testcase>
	</testsuite>
	<testsuite name="unittest.loader.ModuleSkipped-20270102092236" tests="1" file="unittest/loader.py" time="0.000" timestamp="2027-01-02T09:22:36" failures="0" errors="0" skipped="1">
		<testcase classname="unittest.loader.ModuleSkipped.suite" name="test_skip" time="0.000" timestamp="2027-01-02T09:22:36" file="unittest/loader.py" line="53">
			<skipped type="skip" message="mod"/>
		</testcase>
	</testsuite>
</testsuites>
