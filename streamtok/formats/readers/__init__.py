"""A module for each format, with `claim`, `parse` or `open_file`, as `formats.base` describes."""
