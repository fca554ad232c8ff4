from shardpipe.cli.main import main

raise SystemExit(main())
