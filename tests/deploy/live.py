"""Checks what operators and Python callers rely on, against running processes.

Usage: PYTHONPATH=proto:examples/python python tests/deploy/live.py BATON_BINARY
It needs helm and promtool on the PATH.
"""

import re
import subprocess
import sys
import tomllib
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import client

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


def check_the_client_resumes(doomed: Server, spare: Server) -> None:
    request = client.messages.GenerateRequest(
        prompt="Once", n=2, max_tokens=1500, ignore_eos=True, top_logprobs=5, sampling={"seed": 7}
    )

    def choices(routers: list[Server], kill: Server | None) -> list[tuple[list[int], str]]:
        deltas = []
        for event in client.generate([router.address for router in routers], request):
            if isinstance(event, client.messages.Delta):
                deltas.append(event)
            if kill and len(deltas) == 10:
                kill.process.kill()
        by_choice = [[delta for delta in deltas if delta.choice == choice] for choice in range(2)]
        return [([id for d in own for id in d.token_ids], "".join(d.text for d in own)) for own in by_choice]

    expected = choices([spare], kill=None)
    assert [len(tokens) for tokens, _ in expected] == [1500, 1500]
    before = sample(scrape(spare), "baton_router_output_tokens_total")
    assert choices([doomed, spare], kill=doomed) == expected, "the resumed answer differs"
    assert sample(scrape(spare), "baton_router_output_tokens_total") > before, "nothing was resumed"


def check_the_client_prints(router: Server) -> None:
    flags = ["Hi", "--router", router.address, "--seed=1", "--max-tokens=20"]
    printed = subprocess.check_output([sys.executable, client.__file__, *flags])
    assert printed == subprocess.check_output([sys.argv[1], "generate", *flags], env={})


def scrape(server: Server) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{server.http_address}/metrics", timeout=60) as response:
        return str(response.read().decode())


def sample(metrics: str, name: str) -> float:
    return sum(float(line.split()[-1]) for line in metrics.splitlines() if line.startswith(name + "{"))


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


def check_the_chart_writes_only_known_settings(*names: str) -> None:
    examples = [f"--values={ROOT}/helm/baton/examples/{name}.yaml" for name in names]
    manifests = subprocess.check_output(["helm", "template", ROOT / "helm/baton", *examples], text=True)
    files = re.findall(r"baton\.toml: \|\n((?:    .*\n)+)", manifests)
    assert len(files) == 3
    for file in files:
        settings = tomllib.loads(file)
        command = "router" if "worker" in settings else "worker"
        flags = subprocess.check_output([sys.argv[1], command, "--help"], text=True)
        unknown = {key for key in settings.keys() - {"tenants"} if f"--{key} " not in flags}
        assert not unknown, f"baton {command} has no {unknown}"


def main() -> None:
    check_the_chart_writes_only_known_settings("gpu", "production")
    check_the_chart_writes_only_known_settings("roles")
    with ExitStack() as stack:
        worker = stack.enter_context(baton("worker", f"--model={MODEL}", "--device=cpu"))
        doomed, router = (stack.enter_context(baton("router", "--worker", worker.address)) for _ in range(2))
        check_the_client_resumes(doomed, router)
        check_the_client_prints(router)
        check_metrics([router, worker])
    print("the Python client, the metrics and the chart's settings are in order")


if __name__ == "__main__":
    main()
