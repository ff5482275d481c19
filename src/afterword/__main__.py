from afterword.cli.main import main

raise SystemExit(main())
