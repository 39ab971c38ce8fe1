"""The occjepa command, with one module per subcommand.

Subcommands import heavy modules inside their functions, so that `--help` is fast. Their docstrings
and option annotations are the help text.
"""
