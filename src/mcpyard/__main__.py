from mcpyard.cli.main import main

main(prog_name="mcpyard")
