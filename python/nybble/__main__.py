from nybble.cli import main

main()
