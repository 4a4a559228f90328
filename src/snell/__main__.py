from snell.cli.main import main

main()
