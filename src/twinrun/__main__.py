from twinrun._cli import main

main()
