from kogtune.cli import main

main()
