from gradconf.cli.main import main

raise SystemExit(main())
