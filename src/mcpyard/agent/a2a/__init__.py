"""The Agent2Agent protocol, through its official SDK: our agents for others, and theirs for us."""

import os

# Read when the SDK is imported. It would otherwise make spans of its own, and warn that it does.
os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")
