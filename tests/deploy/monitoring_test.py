"""A real Prometheus scrapes a reducer, and runs the alert rules and the dashboard's queries."""

import json
import re
import signal
import subprocess
import unittest
import urllib.parse
import urllib.request

import yaml
from support import ALLSUM, REPOSITORY, Case, free_port

from cluster import wait_until  # isort: skip

FOLDER = REPOSITORY / "deploy" / "monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
ODD_NAME = 'a"b\\c\n} 1 <é>'


def get(address, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}{path}", timeout=60
    ) as reply:
        return reply.read().decode()


class Monitoring(Case):
    def start_prometheus(self, target):
        scrape = {"job_name": "allsum", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
        settings = {"global": {"evaluation_interval": "1s"}, "scrape_configs": [scrape]}
        settings["rule_files"] = [str(FOLDER / "alerts.yml")]
        (self.folder / "prometheus.yml").write_text(json.dumps(settings))
        address = f"127.0.0.1:{free_port()}"
        flags = [f"--config.file={self.folder}/prometheus.yml", f"--storage.tsdb.path={self.folder}/data"]
        self.start(["prometheus", *flags, f"--web.listen-address={address}"]).wait_for_output(
            "ready to receive", 120
        )
        return lambda text: json.loads(get(address, "/api/v1/query?query=" + urllib.parse.quote(text)))[
            "data"
        ]["result"]

    def test_prometheus_sees_each_jobs_trouble(self):
        reducer = self.start_reducer("--metrics", "127.0.0.1:0", ALLSUM_TOKEN="secret")
        target = re.search(r"metrics on (\S+)", reducer.err())[1]
        self.assertEqual([get(target, "/healthz"), get(target, "/readyz")], ["ok\n", "ok\n"])
        pool = {"ALLSUM_SERVERS": reducer.address, "ALLSUM_TOKEN": "secret"}
        self.start_troubled_job("slow", 2, "slow", pool)
        self.start_troubled_job("nan", 1, ODD_NAME, pool)
        self.start_troubled_job("stuck", 0, "stuck", pool)
        self.ends(1, [ALLSUM, "status"], ALLSUM_SERVERS=reducer.address, ALLSUM_TOKEN="wrong")
        query = self.start_prometheus(target)

        def ranks(text):
            return [series["metric"]["rank"] for series in query(text)]

        for text, wanted in [
            ('allsum_rank_wait_seconds_total{name=~"slow.*"} > 2', ["2"]),
            ('allsum_rank_awaited{name=~"stuck.*"}', ["0"]),
            ('ALERTS{alertname="AllsumNonFinite", alertstate="firing"}', ["1"]),
        ]:
            wait_until(text, lambda text=text, wanted=wanted: ranks(text) == wanted, 120)
        for text in QUERIES:
            wait_until(text, lambda text=text: query(text.replace("$__rate_interval", "1m")), 60)
        (sighting,) = query("allsum_rank_first_non_finite_call == 5")
        self.assertTrue(sighting["metric"]["name"].startswith(ODD_NAME.replace("\n", "\\x0a")), sighting)
        self.assertEqual(query("allsum_refusals_total")[0]["value"][1], "1")
        self.assertTrue(query("allsum_received_bytes_total >= 3 * 4000 * allsum_calls_total > 0"))

        page = get(target, "/metrics")
        subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)
        served = set(re.findall(r"^allsum_\w+", page, re.MULTILINE))
        used = set(re.findall(r"allsum_\w+", " ".join(QUERIES + [rule["expr"] for rule in RULES])))
        self.assertLessEqual(used, served)
        guide = (REPOSITORY / "docs" / "operations.md").read_text()
        self.assertEqual(set(re.findall(r"`(allsum_\w+)`", guide)), served)

    def test_a_reducer_that_is_handing_over_is_alive_but_not_ready(self):
        def look():
            reducer = self.start_reducer("--metrics", "127.0.0.1:0")
            (rank,) = self.start_troubled_job("slow", 0, "j", {"ALLSUM_SERVERS": reducer.address}, ranks=[0])
            reducer.wait_for_output("joined")
            rank.popen.send_signal(signal.SIGSTOP)
            reducer.popen.terminate()
            target = re.search(r"metrics on (\S+)", reducer.err())[1]
            try:
                while get(target, "/healthz") and get(target, "/readyz"):
                    pass
            except OSError as error:  # on a busy machine it may be gone already
                return getattr(error, "code", None) == 503 and error.url.endswith("/readyz")

        wait_until("/readyz to answer 503", look, 30)

    def test_each_alert_fires_on_its_trouble_and_on_nothing_else(self):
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
            "AllsumNonFinite": {'allsum_rank_first_non_finite_call{name="j",rank="1"}': "5+0x30"},
            "AllsumPoolDegraded": {'allsum_job_reducers_out{name="j"}': "1+0x30"},
            "AllsumFailoversRepeat": {"allsum_view_changes_total": "0+1x30"},
            "AllsumRefusals": {"allsum_refusals_total": "0+5x30"},
            "AllsumMemoryNearlyFull": {"allsum_memory_reserved_bytes": "90+0x30"},
        }
        self.assertEqual(set(troubles), {rule["alert"] for rule in RULES})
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
            for alert, change in troubles.items()
        ]
        (self.folder / "test.yml").write_text(
            json.dumps({"rule_files": [str(FOLDER / "alerts.yml")], "tests": tests})
        )
        self.ends(0, ["promtool", "check", "rules", FOLDER / "alerts.yml"])
        self.ends(0, ["promtool", "test", "rules", self.folder / "test.yml"])


if __name__ == "__main__":
    unittest.main()
