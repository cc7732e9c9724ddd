"""What a process holds, as the kernel counts it, does not grow with the corpus."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

SCRIPT = """
import json, os, sys
import streamtok as st

def status(name):
    return 1024 * int(open("/proc/self/status").read().split(name + ":")[1].split()[0])

rows = st.windows(st.open_corpus(sys.argv[1], dtype="uint16"), 512)
list(st.Pipeline(rows[:64], 8, output="numpy"))
before, maps, descriptors, count = status("VmRSS"), 0, 0, 0
for count, _ in enumerate(st.Pipeline(rows, 64, output="numpy", **eval(sys.argv[2])), 1):
    if count % 20 == 0:
        maps = max(maps, open("/proc/self/maps").read().count(sys.argv[1]))
        descriptors = max(descriptors, len(os.listdir("/dev/fd")))
assert count == len(rows) // 64
assert sys.argv[1] not in open("/proc/self/maps").read()
print(json.dumps([status("VmHWM") - before, maps, descriptors]))
"""


@pytest.mark.parametrize("shuffle", ["False", "st.Lanes(32)", "'exact'"])
def test_an_epoch_of_many_files_holds_few_of_their_pages_maps_and_descriptors(tmp_path, shuffle):
    for number in range(2000):
        with open(tmp_path / f"train_{number}.bin", "wb") as file:
            file.truncate(100_000)
    options = f"dict(shuffle={shuffle}, memory_bytes=6_000_000)"
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path, options])
    resident_bytes, maps, descriptors = json.loads(output)
    assert resident_bytes < 60e6  # The corpus is 200 MB.
    assert maps < 200
    assert descriptors < 20
