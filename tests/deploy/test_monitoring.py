"""A real Prometheus scrapes a reducer, and runs the alert rules and the dashboard's queries."""

import json
import re
import signal
import subprocess
import urllib.parse
import urllib.request

import yaml
from deployment import ALLSUM, start_troubled_job

from support.paths import REPOSITORY
from support.processes import reserve_port, wait_until

FOLDER = REPOSITORY / "deploy" / "monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
METRICS = ["--threads", 1, "--metrics", "127.0.0.1:0"]
ODD_NAME = 'a"b\\c\n} 1 <é>'


def get(address, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}{path}", timeout=60
    ) as reply:
        return reply.read().decode()


def status_of(address, path):
    """None if nothing answers."""
    try:
        get(address, path)
    except OSError as error:
        return getattr(error, "code", None)
    return 200


def start_prometheus(processes, tmp_path, target):
    scrape = {"job_name": "allsum", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    settings = {"global": {"evaluation_interval": "1s"}, "scrape_configs": [scrape]}
    settings["rule_files"] = [str(FOLDER / "alerts.yml")]
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    address = f"127.0.0.1:{reserve_port()}"
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    processes.start(["prometheus", *flags, f"--web.listen-address={address}"])
    wait_until("Prometheus to be ready", lambda: status_of(address, "/-/ready") == 200, pause=0.2)

    def query(text):
        return json.loads(get(address, "/api/v1/query?query=" + urllib.parse.quote(text)))["data"]["result"]

    return query


def test_prometheus_sees_each_jobs_trouble(processes, tmp_path):
    reducer = processes.start_reducer(METRICS, {"ALLSUM_TOKEN": "secret"})
    target = reducer.metrics
    assert [get(target, "/healthz"), get(target, "/readyz")] == ["ok\n", "ok\n"]
    pool = {"ALLSUM_SERVERS": reducer.address, "ALLSUM_TOKEN": "secret"}
    start_troubled_job(processes, "slow", 2, "slow", pool)
    start_troubled_job(processes, "nan", 1, ODD_NAME, pool)
    start_troubled_job(processes, "stuck", 0, "stuck", pool)
    processes.run([ALLSUM, "status"], {"ALLSUM_SERVERS": reducer.address, "ALLSUM_TOKEN": "wrong"}, status=1)
    query = start_prometheus(processes, tmp_path, target)

    def ranks(text):
        return [series["metric"]["rank"] for series in query(text)]

    for text, wanted in [
        ('allsum_rank_wait_seconds_total{name=~"slow.*"} > 2', ["2"]),
        ('allsum_rank_awaited{name=~"stuck.*"}', ["0"]),
        ('ALERTS{alertname="AllsumNonFinite", alertstate="firing"}', ["1"]),
    ]:
        wait_until(text, lambda text=text, wanted=wanted: ranks(text) == wanted, pause=0.2)
    for text in QUERIES:
        wait_until(text, lambda text=text: query(text.replace("$__rate_interval", "1m")), pause=0.2)
    (event,) = query("allsum_rank_first_non_finite_call == 5")
    assert event["metric"]["name"] == ODD_NAME.replace("\n", "\\x0a"), event
    assert query("allsum_refusals_total")[0]["value"][1] == "1"
    assert query("allsum_received_bytes_total >= 3 * 4000 * allsum_calls_total > 0")

    page = get(target, "/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)
    served = set(re.findall(r"^allsum_\w+", page, re.MULTILINE))
    used = set(re.findall(r"allsum_\w+", " ".join(QUERIES + [rule["expr"] for rule in RULES])))
    assert used <= served
    guide = (REPOSITORY / "docs" / "operations.md").read_text()
    assert set(re.findall(r"`(allsum_\w+)`", guide)) == served


def test_a_reducer_that_is_handing_over_is_alive_but_not_ready(processes):
    def look():
        reducer = processes.start_reducer(METRICS)
        (rank,) = start_troubled_job(
            processes, "slow", 0, "j", {"ALLSUM_SERVERS": reducer.address}, ranks=[0]
        )
        wait_until("the rank to join", lambda: "\nallsum_jobs 1\n" in get(reducer.metrics, "/metrics"))
        rank.popen.send_signal(signal.SIGSTOP)
        reducer.popen.terminate()
        wait_until("SIGTERM to arrive", lambda: status_of(reducer.metrics, "/readyz") != 200)
        return [status_of(reducer.metrics, path) for path in ("/readyz", "/healthz")] == [503, 200]

    # On a busy machine the reducer can be gone before it is asked, so this may take several tries.
    wait_until("/readyz to answer 503", look)


def test_each_alert_fires_on_its_trouble_and_on_nothing_else(processes, tmp_path):
    healthy = {
        'up{job="allsum"}': "1+0x30",
        'allsum_job_stalled_seconds{name="j"}': "5+0x30",
        'allsum_rank_wait_seconds_total{name="j",rank="0"}': "0+15x30",
        'allsum_rank_wait_seconds_total{name="j",rank="1"}': "0+1x30",
        'allsum_rank_wait_seconds_total{name="j",rank="2"}': "0+15x30",
        'allsum_job_reducers_out{name="j"}': "0+0x15 1 1 0+0x13",
        "allsum_view_changes_total": "0+0x15 1 1 2+0x13",
        "allsum_jobs": "1+0x30",
        "allsum_refusals_total": "3+0x30",
        "allsum_memory_reserved_bytes": "50+0x30",
        "allsum_memory_limit_bytes": "100+0x30",
    }
    troubles = {
        "AllsumReducerDown": {'up{job="allsum"}': "0+0x30"},
        "AllsumJobStuck": {'allsum_job_stalled_seconds{name="j"}': "0+60x30"},
        "AllsumStraggler": {'allsum_rank_wait_seconds_total{name="j",rank="2"}': "0+1x30"},
        "AllsumNonFinite": {
            'allsum_rank_first_non_finite_call{name="j",rank="1"}': "5+0x30",
            'allsum_rank_first_non_finite_time_seconds{name="j",rank="1"}': "900+0x30",
        },
        "AllsumPoolDegraded": {'allsum_job_reducers_out{name="j"}': "1+0x30"},
        "AllsumFailoversRepeat": {"allsum_view_changes_total": "0+1x30"},
        "AllsumRefusals": {"allsum_refusals_total": "0+5x30"},
        "AllsumMemoryNearlyFull": {"allsum_memory_reserved_bytes": "90+0x30"},
    }
    # A job that keeps changing its ranks is no trouble, and hides none.
    elastic = {
        'allsum_job_generation{name="j"}': "0+4x30",
        'allsum_job_world_size{name="j"}': "5+0x30",
        "allsum_view_changes_total": "0+20x30",
    }
    cases = [
        *troubles.items(),
        ("AllsumRefusals", elastic | troubles["AllsumRefusals"]),
        ("AllsumFailoversRepeat", elastic | {"allsum_view_changes_total": "0+60x30"}),
    ]
    assert set(troubles) == {rule["alert"] for rule in RULES}
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": row} for name, row in (healthy | change).items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "25m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}],
                }
            ],
        }
        for alert, change in cases
    ]
    # Rank 5 is slow and sends NaN, and rank 4, which waits for it on their host, passes both on to its group.
    sharded = {
        'allsum_rank_wait_seconds_total{name="j",rank="5"}': "0+20x30",
        'allsum_rank_wait_seconds_total{name="j",group="a",rank="4"}': "0+25x30",
        'allsum_rank_wait_seconds_total{name="j",group="b",rank="5"}': "0+24x30",
        'allsum_rank_first_non_finite_call{name="j",group="a",rank="4"}': "3+0x30",
        'allsum_rank_first_non_finite_time_seconds{name="j",group="a",rank="4"}': "901+0x30",
        'allsum_rank_first_non_finite_call{name="j",group="b",rank="5"}': "7+0x30",
        'allsum_rank_first_non_finite_time_seconds{name="j",group="b",rank="5"}': "900+0x30",
    }
    blamed = {"expr": 'count by (rank) (ALERTS{alertstate="firing"})', "eval_time": "25m"}
    tests.append(
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": row} for name, row in sharded.items()],
            "promql_expr_test": [blamed | {"exp_samples": [{"labels": '{rank="5"}', "value": 2}]}],
        }
    )
    (tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(FOLDER / "alerts.yml")], "tests": tests})
    )
    processes.run(["promtool", "check", "rules", FOLDER / "alerts.yml"])
    processes.run(["promtool", "test", "rules", tmp_path / "test.yml"])
