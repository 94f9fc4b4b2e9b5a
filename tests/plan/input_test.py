"""Figures as people type them, and tables as spreadsheets save them."""

import unittest

from command import CommandTest

PLAN = "--workers 4 --worker-gbps 10"
SAVED = {
    "plain": "name,gbps,price\nbig,1600,1088.5\nsmall,32,0.567\n",
    "Windows": '\ufeff"Name","Gbps","Price"\r\n"big","1,600","$1,088.50"\r\n"small","32","$0.567"',
    "old Mac": "name, gbps, price\rbig, 1600, 1088.5\r \rsmall, 32, 5.67E-01\r",
    "German": "sep=;\nPreise;\nprice;note;name;gbps;\n1.088,5;a, b;big;1.600;\n0,567 €;;small;32,0;\n;;;;\n",
    "French": "name;gbps;price\nbig;1\u202f600;1\u00a0088,5\nsmall;32;0,567\nTotal;1632;1089,067\n",
    "Unicode text": "name\tgbps\tprice\r\nbig\t1600\t1088.5\r\nsmall\t32\t0.567\r\n".encode("utf-16"),
    "units": "Machine type,Bandwidth (Mbit/s),Price (USD/h)\nbig,1600000,1088.5\nsmall,4 GB/s,0.567\n",
    "long notes": 'name,note,gbps,price\nbig,"say ""a"",\nthen b",1600,1088.5\n# c, "d\nsmall,,32,0.567\n',
}


class Figures(CommandTest):
    def reads(self, flag, key, expected, *texts, rest="--bytes 1M"):
        for text in texts:
            with self.subTest(text):
                self.near(self.plan(f"{PLAN} {rest}", flag, text)[key], expected)

    def test_as_typed(self):
        self.reads("--bytes", "bytes", 3 << 19, "1.5M", "1,5 MiB", "1536kb", "1,572,864", "1_572_864 bytes")
        self.reads(
            "--params", "bytes", 6e9, "1.5B", "1500m", "1.5e9", "1.5 billion", "1 500 000 000", rest=""
        )
        self.reads(
            "--worker-gbps", "worker_gbps", 100, "100G", "100 Gbit/s", "100gbps", "12.5 GB/s", "100000Mb/s"
        )
        self.reads("--worker-price", "worker_price", 0.567, "$0.567", "0,567", ".567 USD/h")
        self.reads("--latency", "latency_seconds", 5e-5, "50us", "50 µs", "0.05ms")

    def test_doubtful_or_wrong(self):
        for flag, text, cause in (
            ("--bytes", "1,500M", "1500 or 1.5000"),
            ("--bytes", "-1", "--bytes"),
            ("--bytes", "1.2.3M", "--bytes"),
            ("--worker-gbps", "0", "--worker-gbps"),
            ("--worker-gbps", "nan", "--worker-gbps"),
            ("--worker-gbps", "10GB", "GB/s for bytes"),
            ("--reducer-gbps", "32,16", "4x32+16"),
            ("--latency", "50", "a unit"),
            ("--overlap", "65", "100%"),
            ("--dtype", "bf17", "bf16"),
        ):
            self.refused(cause, f"plan {PLAN} --bytes 1M", flag, text)

    def test_models_have_their_published_sizes(self):
        sizes = {
            "BERT-base": 109_482_240,
            "bert_large": 335_141_888,
            "ResNet50": 25_557_032,
            "gpt2": 124_439_808,
        }
        for name, parameters in sizes.items():
            self.assertEqual(self.plan(f"{PLAN} --model {name} --dtype fp8")["bytes"], parameters)


class MachineTypes(CommandTest):
    FLAGS = "--workers 4 --bytes 1M --worker-type big --reducer-type SMALL --machines"

    def test_however_saved(self):
        for how, content in SAVED.items():
            with self.subTest(how):
                plan = self.plan(self.FLAGS, self.file(content))
                found = [
                    plan[f"{side}_{figure}"] for side in ("worker", "reducer") for figure in ("gbps", "price")
                ]
                self.assertEqual(found, [1600, 1088.5, 32, 0.567])

    def test_a_bad_file_gets_its_line_and_cause(self):
        for content, cause in (
            ("name,gbps,price\r\nbig,1,1\r\n\r\nsmall,1,#REF!\r\n", 'line 4: price is "#REF!"'),
            ("name,gbps,price\nbig,,1\n", "line 2: gbps"),
            ("name,gbps,price\nbig,1,0,5\n", "line 2: 4 cells under 3 headings"),
            ("name;gbps;price\nbig;1.600;1\n", "could mean either"),
            ('name,gbps,price\n"big,1,1\nsmall,1,1\n', "line 2: a quote"),
            ("name,gbps,price\nbig,1,1\nBig,2,2\n", "line 3: name"),
            ("name,gbps,price,price\nbig,1,1,2\n", "line 1: two columns"),
            ("name,gbps,price\n", "no rows"),
            ("Ours\nname;gbps\nbig;1\n", "line 2: no column has the heading price"),
            ("big,1,1\n", "headings name, gbps and price"),
            (b"PK\x03\x04\x00\x00", "as CSV"),
            ("", "is empty"),
        ):
            self.refused(cause, "plan " + self.FLAGS, self.file(content))
        self.refused("directory", "plan " + self.FLAGS, self.folder)

    def test_the_built_in_list_can_be_edited_and_used(self):
        edited = self.output("plan --list-machines").replace("n1-highcpu-16,32,", "n1-highcpu-16,25,")
        flags = "--workers 8 --worker-type a2-highgpu-8g --reducer-type n1-highcpu-16 --bytes 1G --machines"
        self.assertEqual(self.plan(flags, self.file(edited))["reducers"], 32)

    def test_a_misspelt_type_gets_the_nearest(self):
        for typed, meant in (("a2-hihgpu-8g", "a2-highgpu-8g"), ("n1-higcpu16", "n1-highcpu-16")):
            self.refused(f"nearest are {meant},", "plan --workers 4 --bytes 1M --worker-type", typed)
        for gpu in ("T4", "V100", "P100"):
            self.refused(f"x{gpu.lower()}", "plan --workers 4 --bytes 1M --worker-type", gpu)


class Buckets(CommandTest):
    FLAGS = "--workers 2 --reducers 1 -n 1 -w 0 --buckets"

    def buckets(self, source):
        replay = self.bench(self.FLAGS, source)["replay"]
        return [(bucket["size"], round(bucket["gap_seconds"] * 1e6)) for bucket in replay["buckets"]]

    def test_tables_and_lists(self):
        for content in ("size,gap\n1.5K,2ms\n4096,\n", "layer;Gap (ms);size_kb\r\na;2,0;1,5\r\nb;0;4\r\n"):
            self.assertEqual(self.buckets(self.file(content)), [(1536, 2000), (4096, 0)])
        for source in (self.file("# ours\n1.5K\n\n4093\n"), "1.5K, 4096,"):
            self.assertEqual(self.buckets(source), [(1536, 0), (4096, 0)])

    def test_mistakes(self):
        self.refused("line 3: gap", "bench " + self.FLAGS, self.file("size,gap\n1K,1ms\n1K,5\n"))
        self.refused("no heading `size`, and its line 1", "bench " + self.FLAGS, self.file("1K,1ms\n"))
        self.refused("one number", "bench --buckets 26,214,400")
        self.refused("within a number", "bench --sizes 1,048,576")
        self.refused("above zero", "bench --buckets 1K,0")
        self.refused("No such file", "bench --buckets missing.csv")
        self.refused("--sizes", "bench --buckets 1K --sizes 1K")
        self.refused("resnet-50", "bench --model vgg")


if __name__ == "__main__":
    unittest.main()
