from sparkgap.cli import main

main()
