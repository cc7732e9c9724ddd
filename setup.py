"""Builds the C core. pyproject.toml's way to say this is still experimental, and warns."""

from glob import glob

from setuptools import Extension, setup

core = Extension(
    "streamtok.core._native",
    sources=sorted(glob("streamtok/core/*.c")),
    depends=sorted(glob("streamtok/core/*.h")),
    extra_compile_args=["-O3", "-fvisibility=hidden", "-DPy_LIMITED_API=0x030B0000"],
    py_limited_api=True,
)
setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}})
