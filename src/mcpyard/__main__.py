"""The `mcpyard` command."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["connect"]:
        from mcpyard import connect

        connect.main(sys.argv[2:])  # It returns only if the full command is needed.
    from mcpyard.cli.main import main as command

    command(prog_name="mcpyard")


if __name__ == "__main__":
    main()
