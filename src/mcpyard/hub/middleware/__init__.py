"""The stages of the pipeline, one to a file. `hub/pipeline.py` has their order."""
