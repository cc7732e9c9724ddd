"""What a result was measured on."""

import json
import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.compare import runner
from benchmarks.compare.contenders import CONTENDERS


def hardware() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {
        "CPU": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": f"{memory_bytes / (1 << 30):.0f} GiB",
        "system": f"{platform.system()} {platform.release().partition('-')[0]}",
    }


def versions(names: list[str]) -> dict[str, str]:
    found = {"Python": platform.python_version()}
    found |= {name: version(name) for name in ("streamtok", "torch", "numpy")}
    packages = {CONTENDERS[name].package for name in names} - {None}
    if packages and runner.PEERS_PYTHON.exists():
        command = [
            runner.PEERS_PYTHON,
            "-m",
            "pip",
            "list",
            "--format=json",
            "--disable-pip-version-check",
        ]
        for each in json.loads(subprocess.check_output(command)):
            name = each["name"].replace("_", "-")
            if name in packages:
                found[name] = each["version"]
            elif found.get(name, each["version"]) != each["version"] and name != "Python":
                found[f"{name} (peers)"] = each["version"]
    return found
