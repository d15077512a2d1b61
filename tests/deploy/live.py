"""Checks the metrics that the dashboard, the alerts, the chart and the manual name, on a live fleet.

Usage: python tests/deploy/live.py BATON_BINARY
It needs promtool on the PATH.
"""

import re
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODEL = ROOT / "tests/fixtures/models/llama"
METRIC_NAME = re.compile(r"\bbaton_(?:router|worker)_\w+")
USERS_OF_METRICS = [
    "deploy/grafana/dashboard.json",
    "helm/baton/files/alerts.yaml",
    "helm/baton/templates/workers.yaml",
    "docs/observability.md",
]


@dataclass
class Server:
    process: subprocess.Popen[str]
    address: str
    http_address: str


@contextmanager
def baton(*arguments: str) -> Iterator[Server]:
    """A router or a worker on free ports, once it is ready."""
    command = [sys.argv[1], *arguments, "--listen=127.0.0.1:0", "--http-listen=127.0.0.1:0"]
    environment = {"RUST_LOG": "error"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout
            listening, http, ready = (process.stdout.readline().split() for _ in range(3))
            assert ready == ["ready"], f"{command} did not start"
            yield Server(process, listening[-1], http[-1])
        finally:
            process.kill()


def generate(router: Server) -> None:
    """Some metrics exist only once a request has been served."""
    command = [sys.argv[1], "generate", "Hi", "--router", router.address, "--max-tokens=20"]
    subprocess.run(command, env={}, stdout=subprocess.DEVNULL, check=True)


def scrape(server: Server) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{server.http_address}/metrics", timeout=60) as response:
        return str(response.read().decode())


def check_metrics(servers: list[Server]) -> None:
    pages = [scrape(server) for server in servers]
    for page in pages:
        subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)
    series = [line for page in pages for line in page.splitlines() if not line.startswith("#")]
    families = {line.split()[2] for page in pages for line in page.splitlines() if line.startswith("# TYPE")}
    exported = families | set(METRIC_NAME.findall("\n".join(series)))
    for file in USERS_OF_METRICS:
        text = (ROOT / file).read_text().replace('\\"', '"')
        used = set(METRIC_NAME.findall(text))
        assert used and used <= exported, f"{file} names metrics that do not exist: {used - exported}"
        for name, matchers in re.findall(r"(baton_\w+)\{([^}]*)\}", text):
            for label in re.findall(r'\w+="\w+"', matchers):
                found = any(line.startswith(name) and label in line for line in series)
                assert found, f"{file} selects {name} with {label}, which does not exist"
    undocumented = families - set(METRIC_NAME.findall((ROOT / "docs/observability.md").read_text()))
    assert not undocumented, f"docs/observability.md lacks {undocumented}"


def main() -> None:
    with ExitStack() as stack:
        worker = stack.enter_context(baton("worker", f"--model={MODEL}", "--device=cpu"))
        router = stack.enter_context(baton("router", "--worker", worker.address))
        generate(router)
        check_metrics([router, worker])
    print("the metrics are in order")


if __name__ == "__main__":
    main()
