from tersa.cli import main

main()
