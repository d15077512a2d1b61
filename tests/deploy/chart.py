"""Renders the chart, and checks what each value does to the manifests.

Usage: python tests/deploy/chart.py
It needs helm on the PATH, and PyYAML. What the chart reads from a live cluster is left to tests/cluster/run.
"""

import json
import shutil
import subprocess
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

HERE = Path(__file__).resolve().parent
CHART = HERE.parents[1] / "helm/baton"
ROUTER = "baton-router"
WORKER = "baton-worker-default"
AUTOSCALING = "poolDefaults.autoscaling.enabled=true,monitoring.prometheusUrl=http://prometheus"

# Values that the chart must refuse, and a word that its error must hold.
REFUSALS = {
    "image.repository=": "image.repository",
    "router.replica=1": "replica",
    "router.settings.max-queued-request=1": "max-queued-request",
    "router.settings.max-queued-requests=many": "max-queued-requests",
    "router.settings.tenants.a.wieght=2": "wieght",
    "router.settings.kv-tokenss=1": "kv-tokenss",
    "poolDefaults.settings.kv_tokens=1": "kv_tokens",
    "pools[0].name=a,pools[0].model=m,pools[0].settings.quantise=int8": "quantise",
    "poolDefaults.device=gpu": "device",
    "poolDefaults.role=prefil": "role",
    "pools[0].name=a": "model",
    "pools[0].name=a,pools[0].model=m,pools[1].name=a,pools[1].model=m": "two pools",
    "tls.requireClientCert=true": "tls.secret",
    "poolDefaults.kvHostTokens=1000": "memory",
    "poolDefaults.kvDiskVolume.emptyDir.sizeLimit=1Gi": "kvDiskTokens",
    "poolDefaults.adapters.a=/sources/a": "sourceVolume",
    "poolDefaults.allowSources={/sources}": "sourceVolume",
    "poolDefaults.adapters={a}": "adapters",
    "poolDefaults.adapterMib=0": "adapterMib",
    "poolDefaults.maxImageTokens=-1": "maxImageTokens",
    "poolDefaults.cacheSize=160GB": "cacheSize",
    "poolDefaults.chatTemplate=a,poolDefaults.settings.chat-template=/b": "chatTemplate",
    "router.imageHosts={https://example.com}": "imageHosts",
    "poolDefaults.autoscaling.enabled=true": "prometheusUrl",
    f"{AUTOSCALING},poolDefaults.autoscaling.minReplicas=9": "maxReplicas",
    "router.autoscaling.enabled=true,router.autoscaling.maxReplicas=1": "maxReplicas",
    "router.autoscaling.enabled=true,router.resources.requests.cpu=null": "requests.cpu",
    "serviceAccount.annotations.a=b": "create",
    "poolDefaults.serviceAccount.annotations.a=b": "create",
    "serviceAccount.create=true,router.serviceAccount.create=true,router.serviceAccount.name=baton,"
    "router.serviceAccount.annotations.a=b": "two service accounts",
    "poolDefaults.podLabels.baton/pool=a": "baton/pool",
    "ingress.enabled=true": "ingress.hosts",
    "grpcRoute.enabled=true": "grpcRoute.parentRefs",
}


def helm_template(*flags: str, chart: Path = CHART) -> subprocess.CompletedProcess[str]:
    command = ["helm", "template", "baton", str(chart), "--set=image.repository=baton", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def example(name: str) -> str:
    return f"--values={CHART}/examples/{name}.yaml"


def value(path: str, content: Any) -> str:
    return f"--set-json={path}={json.dumps(content)}"


class Release:
    """The objects that the chart renders for some flags, by kind and name."""

    def __init__(self, *flags: str, chart: Path = CHART) -> None:
        result = helm_template(*flags, chart=chart)
        assert result.returncode == 0, result.stderr
        documents = [document for document in yaml.safe_load_all(result.stdout) if document]
        self.objects = {(it["kind"], it["metadata"]["name"]): it for it in documents}
        assert len(self.objects) == len(documents), "two objects have the same kind and name"

    def names(self, kind: str) -> set[str]:
        return {name for found, name in self.objects if found == kind}

    def spec(self, kind: str, name: str) -> Any:
        return self.objects[kind, name]["spec"]

    def pod_metadata(self, deployment: str) -> Any:
        return self.spec("Deployment", deployment)["template"]["metadata"]

    def pod(self, deployment: str) -> Any:
        return self.spec("Deployment", deployment)["template"]["spec"]

    def container(self, deployment: str) -> Any:
        return self.pod(deployment)["containers"][0]

    def settings(self, deployment: str) -> dict[str, Any]:
        return tomllib.loads(self.objects["ConfigMap", deployment]["data"]["baton.toml"])

    def volume_of(self, deployment: str, path: str) -> Any:
        """The volume that holds a path in the main container."""
        mounts = self.container(deployment)["volumeMounts"]
        (name,) = (it["name"] for it in mounts if Path(path).is_relative_to(it["mountPath"]))
        (volume,) = (it for it in self.pod(deployment)["volumes"] if it["name"] == name)
        return volume

    def tested_models(self) -> Any:
        return self.spec("Pod", "baton-test")["containers"][0]["command"][4:]


def check_refusal(values: str) -> None:
    result = helm_template(f"--set={values}")
    assert result.returncode != 0, f"the chart takes {values}"
    assert REFUSALS[values] in result.stderr, f"the error for {values} is {result.stderr}"


def check_the_chart_writes_only_known_settings() -> None:
    definitions = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    for names in (["gpu", "production"], ["roles"], ["adapters"], ["encoders"], ["buckets"]):
        release = Release(*map(example, names), "--set=poolDefaults.chatTemplate=a")
        for name in release.names("Deployment"):
            known = definitions["routerSettings" if name == ROUTER else "workerSettings"]["properties"]
            assert release.settings(name).keys() <= known.keys(), name


def check_an_upgrade_that_reuses_old_values() -> None:
    with tempfile.TemporaryDirectory() as folder:
        chart = Path(shutil.copytree(CHART, f"{folder}/baton"))
        shutil.copy(HERE / "values-57f9fe8.yaml", chart / "values.yaml")
        flags = example("gpu"), example("production"), "--set=link.secret=a,poolDefaults.drainSeconds=25"
        assert Release(*flags, chart=chart).objects == Release(*flags).objects
        # A new feature can be turned on in the same command.
        flags_of_features = "--set=router.autoscaling.enabled=true,link.secret=a,poolDefaults.drainSeconds=25"
        assert Release(flags_of_features, chart=chart).objects == Release(flags_of_features).objects


def check_selectors_stay_as_released() -> None:
    release = Release("--set=commonLabels.a=b,router.podLabels.c=d,poolDefaults.podLabels.c=d")
    shared = {"app.kubernetes.io/name": "baton", "app.kubernetes.io/instance": "baton"}
    selectors = {
        ROUTER: shared | {"app.kubernetes.io/component": "router"},
        WORKER: shared | {"app.kubernetes.io/component": "worker", "baton/pool": "default"},
    }
    for name, labels in selectors.items():
        assert release.spec("Deployment", name)["selector"] == {"matchLabels": labels}
        assert release.pod_metadata(name)["labels"] == labels | {"a": "b", "c": "d"}


def check_names_labels_and_annotations() -> None:
    release = Release(example("production"), "--set=commonLabels.a=b,commonAnnotations.c=d,nameOverride=llm")
    for (_, name), found in release.objects.items():
        assert name.startswith("baton-llm")
        assert found["metadata"]["labels"].items() >= {"a": "b", "app.kubernetes.io/name": "llm"}.items()
        assert found["metadata"]["annotations"]["c"] == "d"
    release = Release("--set=fullnameOverride=chat")
    assert release.names("Service") == {"chat", "chat-workers"}
    assert release.settings("chat-router")["worker"][0].startswith("chat-workers.")


def check_listeners_take_both_address_families() -> None:
    release = Release("--set=router.service.ipFamilyPolicy=PreferDualStack,router.service.ipFamilies={IPv6}")
    for name in (ROUTER, WORKER):
        assert all(release.settings(name)[key].startswith("[::]:") for key in ("listen", "http-listen"))
    service = release.spec("Service", "baton")
    assert (service["ipFamilyPolicy"], service["ipFamilies"]) == ("PreferDualStack", ["IPv6"])


def check_one_map_of_settings_serves_routers_and_workers() -> None:
    shared = {"kv-tokens": 4096, "max-queued-requests": 9}
    paths = [
        f"{owner}.settings.{key}={shared[key]}" for owner in ("router", "poolDefaults") for key in shared
    ]
    release = Release(f"--set={','.join(paths)}")
    for name in (ROUTER, WORKER):
        assert shared.items() <= release.settings(name).items(), name


def check_grace_periods_outlast_drains() -> None:
    cases = [
        ("logFormat=json", WORKER, 610),
        ("poolDefaults.drainSeconds=40", WORKER, 50),
        ("poolDefaults.settings.drain-seconds=900", WORKER, 910),
        ("router.settings.shutdown-grace-seconds=900", ROUTER, 915),
    ]
    for values, name, seconds in cases:
        assert Release(f"--set={values}").pod(name)["terminationGracePeriodSeconds"] == seconds, values


def check_default_requests_fill_only_gaps() -> None:
    cases: list[tuple[dict[str, Any], dict[str, Any] | None]] = [
        ({}, {"cpu": 1, "memory": "2Gi"}),
        ({"resources": {"limits": {"cpu": "500m", "memory": "1Gi"}}}, None),
        ({"resources": {"requests": {"cpu": 0}}}, {"cpu": 0, "memory": "2Gi"}),
        ({"device": "cuda", "tensorParallel": 4}, {"cpu": 8, "memory": "32Gi"}),
        ({"cacheSize": "160Gi"}, {"cpu": 1, "memory": "2Gi", "ephemeral-storage": "160Gi"}),
    ]
    pools = [{"name": f"p{index}", "model": "m", **pool} for index, (pool, _) in enumerate(cases)]
    release = Release(value("pools", pools))
    for index, (pool, requests) in enumerate(cases):
        assert release.container(f"baton-worker-p{index}")["resources"].get("requests") == requests, pool
    assert release.container("baton-worker-p3")["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert release.volume_of("baton-worker-p4", "/var/cache/baton")["emptyDir"] == {"sizeLimit": "160Gi"}


def check_gpu_examples_size_their_caches() -> None:
    for name in ("gpu", "roles", "adapters", "encoders", "buckets"):
        release = Release(example(name))
        for deployment in release.names("Deployment"):
            if release.settings(deployment).get("device") == "cuda":
                assert release.volume_of(deployment, "/var/cache/baton").get("emptyDir") != {}, deployment


def check_autoscaling_keeps_replicas() -> None:
    counts = {"many": 5, "few": 1, "too-many": 20, "unset": None}
    pools = [{"name": name, "model": "m", "replicas": count} for name, count in counts.items()]
    release = Release(f"--set={AUTOSCALING}", value("pools", pools), example("platform"))
    found = [release.spec("Deployment", f"baton-worker-{name}").get("replicas") for name in counts]
    assert found == [5, 2, 8, None]
    assert release.spec("Deployment", ROUTER)["replicas"] == 3
    autoscaler = release.spec("HorizontalPodAutoscaler", ROUTER)
    assert (autoscaler["minReplicas"], autoscaler["maxReplicas"]) == (3, 12)
    assert autoscaler["scaleTargetRef"]["name"] == ROUTER


def check_autoscaling_brings_a_service_monitor() -> None:
    keda = "--api-versions=keda.sh/v1alpha1"
    cases = [
        ([], True),
        ([keda, "--api-versions=monitoring.coreos.com/v1"], True),
        ([keda], False),
        (["--set=monitoring.scrapedAlready=true"], False),
    ]
    for flags, expected in cases:
        assert bool(Release(f"--set={AUTOSCALING}", *flags).names("ServiceMonitor")) == expected, flags


def check_service_accounts() -> None:
    release = Release()
    assert not release.names("ServiceAccount")
    assert "serviceAccountName" not in release.pod(WORKER)

    release = Release(example("buckets"), "--set=serviceAccount.create=true,router.serviceAccount.name=ours")
    assert release.names("ServiceAccount") == {
        "baton",
        *(f"baton-worker-{it}" for it in ("eks", "gke", "aks")),
    }
    accounts = {ROUTER: "ours", "baton-worker-eks": "baton-worker-eks", "baton-worker-keys": "baton"}
    for deployment, account in accounts.items():
        assert release.pod(deployment)["serviceAccountName"] == account
        assert release.pod(deployment)["automountServiceAccountToken"] is False
    annotations = release.objects["ServiceAccount", "baton-worker-eks"]["metadata"]["annotations"]
    assert "eks.amazonaws.com/role-arn" in annotations
    assert Release("--set=serviceAccount.automount=true").pod(WORKER)["automountServiceAccountToken"]


def check_buckets() -> None:
    release = Release(example("buckets"))
    settings = release.settings("baton-worker-eks")
    assert (settings["model"], settings["model-name"]) == ("s3://weights/qwen3-8b", "qwen3-8b")
    assert release.container("baton-worker-keys")["envFrom"] == [{"secretRef": {"name": "bucket-keys"}}]
    assert "envFrom" not in release.container(ROUTER)
    assert release.tested_models() == ["qwen3-8b", "qwen3-4b", "qwen3-1.7b", "assistant"]


def check_security_contexts_merge() -> None:
    release = Release(
        "--set=podSecurityContext.runAsUser=null,router.podSecurityContext.fsGroup=7",
        "--set=poolDefaults.securityContext.capabilities.add={IPC_LOCK}",
        "--set=poolDefaults.securityContext.readOnlyRootFilesystem=false",
    )
    for name, group in ((ROUTER, 7), (WORKER, 65532)):
        context = release.pod(name)["securityContext"]
        assert (context["runAsNonRoot"], context["fsGroup"], "runAsUser" in context) == (True, group, False)
    assert release.container(ROUTER)["securityContext"]["readOnlyRootFilesystem"]
    assert release.container(WORKER)["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"add": ["IPC_LOCK"], "drop": ["ALL"]},
        "readOnlyRootFilesystem": False,
    }


def check_placement_and_extras() -> None:
    own = {"name": "own", "image": "other", "securityContext": {"runAsUser": 1}}
    release = Release(example("platform"), value("router.initContainers", [own]))
    assert release.pod(ROUTER)["priorityClassName"] == release.pod(WORKER)["priorityClassName"] == "serving"
    for name, key in ((ROUTER, "topology.kubernetes.io/zone"), (WORKER, "kubernetes.io/hostname")):
        (spread,) = release.pod(name)["topologySpreadConstraints"]
        assert spread["topologyKey"] == key
        assert spread["labelSelector"] == release.spec("Deployment", name)["selector"]
    assert release.pod(ROUTER)["initContainers"] == [own]
    (inheriting,) = release.pod(WORKER)["initContainers"]
    assert all(inheriting[key] == release.container(WORKER)[key] for key in ("image", "securityContext"))
    assert release.volume_of(WORKER, "/certificates/all.crt") == {"name": "certificates", "emptyDir": {}}
    assert release.objects["PriorityClass", "serving"]["description"] == "The pods of baton"
    text = "kind: ConfigMap\napiVersion: v1\nmetadata: {name: {{ .Release.Name }}-extra}"
    assert "baton-extra" in Release(value("extraObjects", [text])).names("ConfigMap")


def check_ingresses_and_routes() -> None:
    release = Release(example("platform"), "--set=router.service.httpPort=80")
    api_paths = ["/v1", "/v2", "/rerank", "/tokenize", "/detokenize"]
    for port, expected in (("http", api_paths), ("grpc", ["/"])):
        (rule,) = release.spec("Ingress", f"baton-{port}")["rules"]
        paths = rule["http"]["paths"]
        assert [it["path"] for it in paths] == expected
        assert all(it["backend"]["service"] == {"name": "baton", "port": {"name": port}} for it in paths)
    (rule,) = release.spec("HTTPRoute", "baton")["rules"]
    assert [it["path"]["value"] for it in rule["matches"]] == api_paths
    assert (rule["backendRefs"], rule["timeouts"]) == ([{"name": "baton", "port": 80}], {"request": "0s"})
    assert release.spec("GRPCRoute", "baton")["rules"] == [
        {"backendRefs": [{"name": "baton", "port": 50051}]}
    ]


def check_a_chat_template_arrives_unchanged() -> None:
    template = '  {{ bos_token }}<|é "x"|>\t\n\n{% if a %}\\n{% endif %} \n'
    release = Release(value("poolDefaults.chatTemplate", template))
    path = Path(release.settings(WORKER)["chat-template"])
    config_map = release.volume_of(WORKER, str(path))["configMap"]["name"]
    assert release.objects["ConfigMap", config_map]["data"][path.name] == template
    edited = Release(value("poolDefaults.chatTemplate", template + "!"))
    assert edited.pod_metadata(WORKER) != release.pod_metadata(WORKER), "an edit must restart the workers"


def check_roles_and_tiers() -> None:
    release = Release(example("roles"))
    prefill = release.settings("baton-worker-prefill")
    decode = release.settings("baton-worker-decode")
    assert (
        prefill.items() >= {"role": "prefill", "kv-host-tokens": 1000000, "kv-disk-tokens": 8000000}.items()
    )
    assert (decode["role"], decode["kv-host-tokens"], "kv-disk" in decode) == ("decode", 0, False)
    assert "ephemeral" in release.volume_of("baton-worker-prefill", prefill["kv-disk"])
    # Workers must be able to fetch pages from each other.
    labels = release.pod_metadata("baton-worker-prefill")["labels"]
    peers = release.spec("NetworkPolicy", "baton-workers")["ingress"][0]["from"]
    assert any(it["podSelector"]["matchLabels"].items() <= labels.items() for it in peers)


def check_adapters() -> None:
    release = Release(example("adapters"), "--set=poolDefaults.adapters.shared=my-team/shared")
    tuned = release.settings("baton-worker-tuned")
    rollouts = release.settings("baton-worker-rollouts")
    assert tuned["adapter"] == ["sql=my-team/qwen3-8b-sql", "support=/sources/adapters/support"]
    assert tuned["allow-source"] == ["/sources/adapters", "my-team"]
    assert [tuned[f"adapter-{size}"] for size in ("slots", "mib", "host-mib")] == [16, 96, 16384]
    assert (rollouts["adapter"], rollouts["allow-source"]) == (["shared=my-team/shared"], ["/sources/runs"])
    assert "adapter-mib" not in rollouts
    mounts = release.container("baton-worker-tuned")["volumeMounts"]
    assert {"name": "sources", "mountPath": "/sources", "readOnly": True} in mounts
    assert release.volume_of("baton-worker-tuned", "/sources")["persistentVolumeClaim"] == {
        "claimName": "weights"
    }


def check_images_and_encoders() -> None:
    release = Release(example("encoders"), "--set=poolDefaults.maxImageTokens=0")
    assert release.tested_models() == ["Qwen/Qwen3-VL-8B-Instruct"]
    assert release.settings(ROUTER)["image-host"] == ["images.example.com", "minio.storage.svc:9000"]
    vision = release.settings("baton-worker-vision")
    embeddings = release.settings("baton-worker-embeddings")
    assert (vision["max-image-tokens"], vision["image-cache-mib"]) == (2048, 4096)
    assert (embeddings["max-image-tokens"], "image-cache-mib" in embeddings) == (0, False)


def main() -> None:
    checks = [it for name, it in globals().items() if name.startswith("check_") and it is not check_refusal]
    with ThreadPoolExecutor(max_workers=2) as threads:
        runs = [threads.submit(check) for check in checks]
        runs += [threads.submit(check_refusal, values) for values in REFUSALS]
        for run in runs:
            run.result()
    print(f"the chart passed {len(checks)} checks, and refused {len(REFUSALS)} wrong values")


if __name__ == "__main__":
    main()
