from dd_harness.cli import main

main()
