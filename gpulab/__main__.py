from gpulab.commands.cli import main

raise SystemExit(main())
