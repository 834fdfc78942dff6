"""The subcommands of `fp4c`, one a file."""
