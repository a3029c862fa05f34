from rayloom.cli import main

main()
