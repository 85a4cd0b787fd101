from sg_retrieval.commands.cli import main

main()
