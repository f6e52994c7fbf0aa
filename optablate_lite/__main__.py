from optablate_lite.cli import main

main()
