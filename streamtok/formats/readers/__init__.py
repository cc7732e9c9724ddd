"""One module for each format, with one function: `claim`, as `formats.base` describes it."""
