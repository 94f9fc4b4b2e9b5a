"""The libraries export their released functions, under their released names, and nothing else.

usage: surface_test.py BUILD
"""

import re
import subprocess
import sys
import unittest
from pathlib import Path

BUILD, HERE = Path(sys.argv[1]), Path(__file__).resolve().parent

RELEASED = re.findall(r"^TAKES\((\w+)", (HERE / "released_api.c").read_text(), re.M)
GUEST_MAY_NEED = re.compile(r"lib(allsum|c|m|dl|rt|pthread|gcc_s|stdc\+\+|ssl|crypto)\.so|ld-linux")


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


class Libraries(unittest.TestCase):
    def check(self, name, functions):
        library = BUILD / "lib" / name
        exported = output("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
        self.assertCountEqual(exported, functions)
        dynamic = output("readelf", "--dynamic", library)
        self.assertIn(f"soname: [{name}.0]", dynamic)
        needed = re.findall(r"Shared library: \[(.*)]", dynamic)
        self.assertEqual([each for each in needed if not GUEST_MAY_NEED.match(each)], [])

    def test_liballsum(self):
        self.check("liballsum.so", [name for name in RELEASED if not name.startswith("allsum_cuda_")])

    @unittest.skipUnless((BUILD / "lib" / "liballsum-cuda.so").exists(), "built without CUDA")
    def test_liballsum_cuda(self):
        self.check("liballsum-cuda.so", [name for name in RELEASED if name.startswith("allsum_cuda_")])


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
