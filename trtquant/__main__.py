from trtquant.cli.main import main

raise SystemExit(main())
