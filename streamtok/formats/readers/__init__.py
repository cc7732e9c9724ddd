"""One module for each kind of file, with `claim` or `open_file`, as `formats.base` describes."""
