from gradconf.cli.main import run

raise SystemExit(run())
