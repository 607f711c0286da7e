"""A job as an Indexed Job of Kubernetes, with a Service for its pods' names, a Secret for code and a volume."""

import base64
import json
import logging
import shlex
import zlib
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

import yaml

from rebec.cluster.submission import Submission, call
from rebec.core import storage
from rebec.core.errors import ConfigError

_DEFAULT_CLAIM = "rebec-runs"
_PORT = 55527
_RESTARTS = 6
_GRACE_S = 180  # Between SIGTERM and the kill, to save.

_log = logging.getLogger(__name__)


def _mount(folder: str, given: str) -> str:
    """Where the pods see the volume: by default, at the folder that holds the run."""
    if storage.is_remote(folder):
        return given or "/rebec"
    run = PurePosixPath(folder)
    mount = given or str(run.parent if len(run.parts) > 2 else run)
    if not run.is_relative_to(mount):
        raise ConfigError(f"The run in {folder} would be lost with its pods. Put it under {mount}, on the volume.")
    return mount


def warn_of_paths(paths: Iterable[str], folder: str, volume: str | None) -> None:
    """That a file is on this machine says nothing of the pods."""
    mount = _mount(folder, (volume or "").partition(":")[2])
    if outside := next((path for path in paths if not PurePosixPath(path).is_relative_to(mount)), None):
        _log.warning("%s is not on the pods' volume, at %s. Move it there, unless their image has it.", outside, mount)


def name_of(job: Submission) -> str:
    """The same for the same folder, so that two jobs cannot train in it at once."""
    return f"{job.name}-{zlib.crc32(job.folder.encode(errors='replace')):08x}"


def manifest(job: Submission, image: str, namespace: str | None, volume: str | None, is_printed: bool) -> str:
    """`volume` is CLAIM or CLAIM:MOUNT. The default claim is made if it does not exist; any other must exist."""
    name, (claim_name, _, mount) = name_of(job), (volume or _DEFAULT_CLAIM).partition(":")
    mount, arguments = _mount(job.folder, mount), list(job.arguments)
    if not any(text.startswith("--cache_dir=") for text in arguments):  # One for all pods, and for the next ones.
        arguments.append(f"--cache_dir={mount}/.rebec-cache")
    meeting = [f"--server_addr={name}-0.{name}:{_PORT}", f"--num_hosts={job.nodes}"] * (job.nodes > 1)
    private = {**job.code, **({} if is_printed else job.credentials)}
    variables: list[dict[str, Any]] = [{"name": key, "value": value} for key, value in job.environment.items()]
    variables += [{"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}} for key in private]
    container = {
        "name": "rebec",
        "image": image,
        # Kubernetes expands $(NAME) here, and reads $$ as $.
        "command": ["python", "-m", "rebec", *(text.replace("$", "$$") for text in arguments), *meeting],
        "env": variables,
        "resources": {"limits": {"nvidia.com/gpu": job.gpus_per_node}} if job.gpus_per_node else {},
        "volumeMounts": [{"name": "run", "mountPath": mount}, {"name": "shm", "mountPath": "/dev/shm"}],
    }
    pod = {
        "subdomain": name,
        "restartPolicy": "Never",  # The Job starts a new pod, by the rules below.
        "terminationGracePeriodSeconds": _GRACE_S,
        "containers": [container],
        "volumes": [
            {"name": "run", "persistentVolumeClaim": {"claimName": claim_name}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},  # NCCL needs more than a container's 64 MiB.
        ],
    }
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [75]}},  # Stopped by SIGTERM, and saved.
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2]}},  # The user's mistake.
    ]
    indexed = {"completionMode": "Indexed", "completions": job.nodes, "parallelism": job.nodes}
    failures = {"backoffLimit": _RESTARTS * job.nodes, "podFailurePolicy": {"rules": rules}}  # One ends all pods.
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": name}}
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "100Gi"}}}

    def resource(version: str, kind: str, name: str, content: dict[str, Any]) -> dict[str, Any]:
        metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
        return {
            "apiVersion": version,
            "kind": kind,
            "metadata": metadata,
            "data" if kind == "Secret" else "spec": content,
        }

    encoded = {key: base64.b64encode(value.encode()).decode() for key, value in private.items()}
    resources = [
        *[resource("v1", "PersistentVolumeClaim", claim_name, claim)] * (volume is None),
        *[resource("v1", "Secret", name, encoded)] * bool(private),
        resource("v1", "Service", name, service | {"ports": [{"name": "coordinator", "port": _PORT}]}),
        resource("batch/v1", "Job", name, indexed | failures | {"template": {"spec": pod}}),
    ]
    return yaml.safe_dump_all(resources, sort_keys=False, width=2**30).rstrip()


def submit(job: Submission, text: str, namespace: str | None) -> tuple[str, str]:
    """The Job's name, and how to follow and cancel it."""
    name, kubectl = name_of(job), ["kubectl", *([f"--namespace={namespace}"] if namespace else [])]
    cancel = f"{shlex.join(kubectl)} delete job,service {name}"
    if call([*kubectl, "get", "job", name, "--ignore-not-found", "--output=name"]) == f"job.batch/{name}":
        raise ConfigError(f"{job.folder} already has a Job. The run outlives it, so first: {cancel}")
    # On the client's side, kubectl would repeat the Secret in an annotation, which `describe` may print.
    apply = [*kubectl, "apply", "--server-side", "--filename=-"]
    call([*apply, "--dry-run=server"], text)  # So that none or all of it is made.
    call(apply, text)
    if job.code:  # Deleting the Job then deletes its Secret.
        uid = call([*kubectl, "get", "job", name, "--output=jsonpath={.metadata.uid}"])
        owned = {"metadata": {"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}]}}
        call([*kubectl, "patch", "secret", name, "--type=merge", f"--patch={json.dumps(owned)}"])
    leader = f"--selector=job-name={name},batch.kubernetes.io/job-completion-index=0"
    status, follow = f"get pods --selector=job-name={name}", f"logs --follow --tail=-1 {leader}"
    return name, f"Status: {shlex.join(kubectl)} {status}\nFollow: {shlex.join(kubectl)} {follow}\nCancel: {cancel}"
