"""The `gpulab` command: a file for each subcommand."""
