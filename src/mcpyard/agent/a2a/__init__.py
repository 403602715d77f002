"""The Agent2Agent protocol, through its official SDK: our agents for others, and theirs for us."""
