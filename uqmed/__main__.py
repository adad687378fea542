from uqmed.cli import main

raise SystemExit(main())
