from quiree.cli import main

main()
