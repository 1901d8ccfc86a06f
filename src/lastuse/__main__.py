from lastuse.cli import main

main()
