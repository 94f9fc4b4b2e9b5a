"""Figures as people type them, and tables as spreadsheets save them."""

import json

import pytest
from command import plan, refused, run, saved
from pytest import approx

PLAN = "--workers 4 --worker-gbps 10"
MACHINES = "--workers 4 --bytes 1M --worker-type big --reducer-type SMALL --machines"
BUCKETS = "bench --json --workers 2 --reducers 1 -n 1 -w 0 --buckets"
UNICODE_TEXT = "\ufeffname\tgbps\tprice\r\nbig\t1600\t1088.5 €\r\nsmall\t32\t0.567\r\n"
SAVED = {
    "plain": "name,gbps,price\nbig,1600,1088.5\nsmall,32,0.567\n",
    "Windows": '\ufeff"Name","Gbps","Price"\r\n"big","1,600","$1,088.50"\r\n"small","32","$0.567"',
    "Windows-1252": "note;name;gbps;price\nGruß;big;1600;1088,5\ncafé;small;32;0,567\n".encode("cp1252"),
    "old Mac": "name, gbps, price\rbig, 1600, 1088.5\r \rsmall, 32, 5.67E-01\r",
    "German": "sep=;\nPreise;\nprice;note;name;gbps;\n1.088,5;a, b;big;1.600;\n0,567 €;;small;32,0;\n;;;;\n",
    "French": "name;gbps;price\nbig;1\u202f600;1\u00a0088,5\nsmall;32;0,567\nTotal;1632;1089,067\n",
    "UTF-16LE": UNICODE_TEXT.encode("utf-16-le"),
    "UTF-16BE": UNICODE_TEXT.encode("utf-16-be"),
    "units": "Machine type,Bandwidth (Mbit/s),Price (USD/h)\nbig,1600000,1088.5\nsmall,4 GB/s,0.567\n",
    "region": "name,gbps,price (us-central1)\nbig,1600,1088.5/h\nsmall,32,0.567 USD\n",
    "long notes": 'name,note,gbps,price\nbig,"say ""a"",\nthen b",1600,1088.5\n# c, "d\nsmall,,32,0.567\n',
    "stray quotes": 'name,gbps,price,note\n#big,1,1\nbig,1600,1088.5,"a" b\nsmall,32,0.567,5"\n',
    "numbered": "#,name,gbps,price\n#1,big,1600,1088.5\n#2,small,32,0.567\n",
}


@pytest.mark.parametrize(
    ("flag", "key", "expected", "texts"),
    [
        ("--bytes", "bytes", 3 << 19, "1.5M|1,5 MiB|1536kb|1,572,864|1_572_864 bytes"),
        ("--params", "bytes", 6e9, "1.5B|1500m|1.5e9|1.5 billion|1 500 000 000"),
        ("--bytes 1 --worker-gbps", "worker_gbps", 100, "100G|100 Gbit/s|100gbps|12.5 GB/s|100000Mb/s"),
        ("--bytes 1 --worker-price", "worker_price", 0.567, "$0.567|0,567|.567 USD/h"),
        ("--bytes 1 --latency", "latency_seconds", 5e-5, "50us|50 µs|0.05ms"),
    ],
)
def test_figures_as_typed(flag, key, expected, texts):
    for text in texts.split("|"):
        assert plan(f"{PLAN} {flag}", text)[key] == approx(expected), text


def test_flags_and_variables_share_their_units():
    flags = "bench --workers 1 --sizes 1K --duration 500us -T 120sec"
    assert "For 0.0005 s" in run(flags, ALLSUM_CHUNK="4096 bytes").stdout


def test_doubtful_or_wrong_figures():
    for flag, cause in (
        ("--bytes 1,500M", "1500 or 1.5000"),
        ("--bytes -1", "--bytes"),
        ("--bytes 1.2.3M", "--bytes"),
        ("--worker-gbps 0", "--worker-gbps"),
        ("--worker-gbps nan", "--worker-gbps"),
        ("--worker-gbps 10GB", "GB/s for bytes"),
        ("--reducer-gbps 32,16", "4x32+16"),
        ("--latency 50", "a unit"),
        ("--overlap 65", "100%"),
        ("--dtype bf17", "bf16"),
        ("--parallelism tp", "ddp, fsdp or hybrid"),
        ("--backend gloo", "nccl or allsum"),
        ("--emit pbs", "slurm"),
        ("--ring-gbps 5", "below the workers' link"),
        ("--param-dtype bf16", "needs --parallelism fsdp"),
        ("--worker-type g5.48xlarge --reducer-type n1-highcpu-16", "is on aws and --reducer-type on gcp"),
        ("--worker-price £3 --reducer-price 1usd", "--worker-price is in GBP and --reducer-price is in USD"),
        ("--worker-type a2-highgpu-8g --worker-price 30€", "is in EUR and the built-in machine types"),
    ):
        refused(cause, f"plan {PLAN} --bytes 1M {flag}")


def test_models_have_their_published_sizes():
    sizes = {"BERT-base": 109_482_240, "bert_large": 335_141_888, "ResNet50": 25_557_032, "gpt2": 124_439_808}
    sizes |= {"llama-1b": 1_100_048_384, "7B": 6_738_415_616, "Llama-70B": 68_976_648_192}
    assert {name: plan(f"{PLAN} --dtype fp8 --model {name}")["bytes"] for name in sizes} == sizes


@pytest.mark.parametrize("how", SAVED)
def test_machines_however_saved(tmp_path, how):
    found = plan(MACHINES, saved(tmp_path, SAVED[how]))
    keys = ("worker_gbps", "worker_price", "reducer_gbps", "reducer_price")
    assert [found[key] for key in keys] == [1600, 1088.5, 32, 0.567]


def test_the_columns_that_a_list_may_add(tmp_path):
    rows = (
        "name;gbps;price (EUR);Spot price;ring_gbps;cloud\nbig;50;8,5;2,5;0,2 Tbit/s;AWS\nsmall;32;1;n/a;;aws"
    )
    found = plan(f"--spot {MACHINES}", saved(tmp_path, rows))
    keys = ("worker_price", "reducer_price", "currency", "ring_gbps")
    assert [found[key] for key in keys] == [2.5, None, "EUR", 200]


def test_a_bad_machine_list_gets_its_line_and_cause(tmp_path):
    for content, cause in (
        ("name,gbps,price\r\nbig,1,1\r\n\r\nsmall,1,#REF!\r\n", 'line 4: price is "#REF!"'),
        ("price,name,gbps\n#N/A,big,1\n", 'line 2: price is "#N/A"'),
        ("name,gbps,price\nbig,,1\n", "line 2: gbps"),
        ("name,gbps,price\nbig,1,0,5\n", "line 2: 4 cells under 3 headings"),
        ("name;gbps;price\nbig;1.600;1\n", "could mean either"),
        ('name,gbps,price\n"big,1,1\nsmall,1,1\n', "line 2: a quote"),
        ("name,gbps,price\nbig,1,1\nBig,2,2\n", "line 3: name"),
        ("name,gbps,price,price\nbig,1,1,2\n", "line 1: two columns"),
        ("name,gbps,price (EUR/h)\nbig,1,$1\nsmall,1,1/h\n", "line 3: price is in EUR"),
        ("name,gbps,price (2026)\nbig,1,30\nsmall,1,1\n", 'line 2: price is "30(2026)"'),
        ("name,gbps,price\n", "no rows"),
        ("Ours\nname;gbps\nbig;1\n", "line 2: no column has the heading price"),
        ("big,1,1\n", "headings name, gbps and price"),
        (b"PK\x03\x04\x00\x00", "as CSV"),
        ("", "is empty"),
    ):
        refused(cause, f"plan {MACHINES}", saved(tmp_path, content))
    refused("directory", f"plan {MACHINES}", tmp_path)
    mixed = saved(tmp_path, "name,gbps,price\nbig,1,$9\nsmall,1,$1\nother,1,€2\n")
    refused("line 4: price is in EUR", "plan --workers 4 --bytes 1M --worker-type big --machines", mixed)


def test_the_built_in_list_can_be_edited_and_used(tmp_path):
    edited = run("plan --list-machines").stdout.replace("n1-highcpu-16,32,", "n1-highcpu-16,25,")
    flags = "--workers 8 --worker-type a2-highgpu-8g --reducer-type n1-highcpu-16 --bytes 1G --machines"
    assert plan(flags, saved(tmp_path, edited))["reducers"] == 32


def test_a_misspelt_type_gets_the_nearest():
    for typed, meant in (("a2-hihgpu-8g", "a2-highgpu-8g"), ("n1-higcpu16", "n1-highcpu-16")):
        refused(f"nearest are {meant},", "plan --workers 4 --bytes 1M --worker-type", typed)
    for gpu in ("T4", "V100", "P100"):
        refused(f"x{gpu.lower()}", "plan --workers 4 --bytes 1M --worker-type", gpu)


def replayed(source):
    result = run(BUCKETS, source)
    buckets = json.loads(result.stdout)["replay"]["buckets"]
    return [(bucket["size"], round(bucket["gap_seconds"] * 1e6)) for bucket in buckets], result.stderr


def test_bucket_tables_and_lists(tmp_path):
    for content in (
        "size,gap\n1.5K,2ms\n4096,\n",
        "layer;Gap (ms);size_kb\r\na;2,0;1,5\r\nb;0;4\r\n",
        "Size (KB);Gap (ms)\n1,5;2\n4;0\n",
    ):
        assert replayed(saved(tmp_path, content)) == ([(1536, 2000), (4096, 0)], "")
    for source in (saved(tmp_path, "# ours\n1.5K\n\n4093\n"), "1.5K, 4096,"):
        assert replayed(source) == ([(1536, 0), (4096, 0)], "")


@pytest.mark.parametrize(
    ("rows", "sizes", "warning"),
    [
        ("#1,4|#2,8|out,20|# the end", [4, 8, 20], ""),
        ("a,4|#b,8", [4], "line 3 is left out as a comment"),
        ("a,4|b,8|Sum,12", [4, 8], "line 4 is left out as a total"),
        ("Summe:,12|a,4|b,8", [4, 8], "line 2 is left out as a total"),
        ("a,4|b,8|Subtotal,12|c,4|Grand total,", [4, 8, 4], "line 6 is left out as a total"),
        ("a sum,4|b sum,4|c sum,8|Total,16", [4, 4, 8], "line 5 is left out as a total"),
        ("a,4|Subtotal,4|Total,4", [4], "line 4 is left out as a total"),
        ("a,4|sum,4|total,20|b,8", [4, 4, 20, 8], "line 4 is kept as a row"),
        ("a,4|b,8|Yhteensä,12", [4, 8, 12], "line 4 is kept as a row"),
    ],
)
def test_no_row_vanishes_or_is_added_in_silence(tmp_path, rows, sizes, warning):
    buckets, said = replayed(saved(tmp_path, f"layer,size|{rows}".replace("|", "\n")))
    assert [size for size, _ in buckets] == sizes
    assert warning in said if warning else not said


def test_bad_buckets(tmp_path):
    assert '"Gap in ms" is not read' in replayed(saved(tmp_path, 'size\t"Gap in ms"\n"4"\t2\n'))[1]
    refused("line 3: gap", BUCKETS, saved(tmp_path, "size,gap\n1K,1ms\n1K,5\n"))
    refused("line 3: size", BUCKETS, saved(tmp_path, "layer,size\n#1,4\n#2,#REF!\n"))
    refused("no heading `size`, and its line 1", BUCKETS, saved(tmp_path, "1K,1ms\n"))
    refused("one number", "bench --buckets 26,214,400")
    refused("within a number", "bench --sizes 1,048,576")
    refused("above zero", "bench --buckets 1K,0")
    refused("No such file", "bench --buckets missing.csv")
    refused("--sizes", "bench --buckets 1K --sizes 1K")
    refused("resnet-50", "bench --model vgg")
