"""Runs a job as a Kubernetes Indexed Job, with a Service that names its pods, a Secret for its code, and a volume."""

import base64
import json
import logging
import shlex
import zlib
from collections.abc import Iterable
from pathlib import PurePosixPath

import yaml

from rebec.cluster.submission import Submission, call
from rebec.core import storage
from rebec.core.errors import PREEMPTED, USER_ERROR, ConfigError

_DEFAULT_CLAIM = "rebec-runs"
_PORT = 55527
_RESTARTS = 6
_GRACE_S = 180  # The time that a pod has to save a checkpoint between SIGTERM and SIGKILL.

_log = logging.getLogger(__name__)


def _mount(folder: str, requested: str) -> str:
    """Returns the path at which the pods mount the volume. The default is the parent of the run's folder."""
    if storage.is_remote(folder):
        return requested or "/rebec"
    run = PurePosixPath(folder)
    mount = requested or str(run.parent if len(run.parts) > 2 else run)
    if not run.is_relative_to(mount):
        raise ConfigError(f"{folder} would be lost with its pods. Put it under {mount}, on the volume.")
    return mount


def warn_of_paths(paths: Iterable[str], folder: str, volume: str | None) -> None:
    """Warns of the first path outside the pods' volume, since the pods cannot see this machine's files."""
    mount = _mount(folder, (volume or "").partition(":")[2])
    for path in paths:
        if not PurePosixPath(path).is_relative_to(mount):
            _log.warning("%s is not on the pods' volume, at %s. Move it there, unless their image has it.", path, mount)
            return


def name_of(job: Submission) -> str:
    """Returns the Job's name. It depends only on the run's folder, so that two jobs cannot train there at once."""
    return f"{job.name}-{zlib.crc32(job.folder.encode(errors='replace')):08x}"


def manifest(job: Submission, image: str, namespace: str | None, volume: str | None, is_printed: bool) -> str:
    """Returns the YAML of all the job's resources. A manifest that `is_printed` leaves out the credentials.

    `volume` is CLAIM or CLAIM:MOUNT. The default claim is created if it does not exist; any other must exist.
    """
    name = name_of(job)
    claim_name, _, requested_mount = (volume or _DEFAULT_CLAIM).partition(":")
    secrets = dict(job.code) if is_printed else {**job.code, **job.credentials}
    container = _container(job, image, _mount(job.folder, requested_mount), secrets)

    def resource(version: str, kind: str, name: str, **content: object) -> dict[str, object]:
        metadata = {"name": name}
        if namespace:
            metadata["namespace"] = namespace
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **content}

    resources = []
    if volume is None:
        claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "100Gi"}}}
        resources.append(resource("v1", "PersistentVolumeClaim", claim_name, spec=claim))
    if secrets:
        encoded = {key: base64.b64encode(value.encode()).decode() for key, value in secrets.items()}
        resources.append(resource("v1", "Secret", name, data=encoded))
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"job-name": name},
        "ports": [{"name": "coordinator", "port": _PORT}],
    }
    if not job.array_size:
        resources.append(resource("v1", "Service", name, spec=service))
    resources.append(resource("batch/v1", "Job", name, spec=_job_spec(job, container, claim_name)))
    return yaml.safe_dump_all(resources, sort_keys=False, width=2**30).rstrip()


def _container(job: Submission, image: str, mount: str, secret_names: Iterable[str]) -> dict[str, object]:
    name = name_of(job)
    arguments = list(job.arguments)
    if not any(argument.startswith("--cache_dir=") for argument in arguments):
        arguments.append(f"--cache_dir={mount}/.rebec-cache")  # All pods share this cache, including later ones.
    if job.nodes > 1:
        arguments += [f"--server_addr={name}-0.{name}:{_PORT}", f"--num_hosts={job.nodes}"]
    variables = [{"name": key, "value": value} for key, value in job.environment.items()]
    secrets = [{"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}} for key in secret_names]
    resources = {}
    if job.gpus_per_node:
        resources["limits"] = {"nvidia.com/gpu": job.gpus_per_node}
    if job.cores:
        resources["requests"] = {"cpu": job.cores}
    return {
        "name": "rebec",
        "image": image,
        # Kubernetes expands $(NAME) here, and reads $$ as $.
        "command": ["python", "-m", "rebec", *(argument.replace("$", "$$") for argument in arguments)],
        "env": [*variables, *secrets],
        "resources": resources,
        "volumeMounts": [{"name": "run", "mountPath": mount}, {"name": "shm", "mountPath": "/dev/shm"}],
    }


def _job_spec(job: Submission, container: dict[str, object], claim_name: str) -> dict[str, object]:
    pod = {
        "subdomain": name_of(job),
        "restartPolicy": "Never",  # The Job starts a new pod instead, by the rules below.
        "terminationGracePeriodSeconds": _GRACE_S,
        "containers": [container],
        "volumes": [
            {"name": "run", "persistentVolumeClaim": {"claimName": claim_name}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},  # NCCL needs more than a container's 64 MiB.
        ],
    }
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [PREEMPTED]}},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [USER_ERROR]}},
    ]
    pods = job.array_size or job.nodes
    return {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        "backoffLimit": _RESTARTS * pods,  # A failure ends all pods, and each of them counts toward the limit.
        "podFailurePolicy": {"rules": rules},
        "template": {"spec": pod},
    }


def submit(job: Submission, text: str, namespace: str | None) -> tuple[str, str]:
    """Applies the manifest in `text`. Returns the Job's name, and the commands that follow and cancel it."""
    name = name_of(job)
    kubectl = ["kubectl", f"--namespace={namespace}"] if namespace else ["kubectl"]
    kinds = "job" if job.array_size else "job,service"
    cancel = f"{shlex.join(kubectl)} delete {kinds} {name}"
    if call([*kubectl, "get", "job", name, "--ignore-not-found", "--output=name"]) == f"job.batch/{name}":
        raise ConfigError(f"{job.folder} already has a Job. The folder outlives it, so first: {cancel}")
    # A client-side apply would repeat the Secret in an annotation, which `describe` may print.
    apply = [*kubectl, "apply", "--server-side", "--filename=-"]
    call([*apply, "--dry-run=server"], text)  # The dry run keeps a bad manifest from being applied in part.
    call(apply, text)
    if job.code:  # Deleting the Job then deletes its Secret.
        uid = call([*kubectl, "get", "job", name, "--output=jsonpath={.metadata.uid}"])
        owned = {"metadata": {"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}]}}
        call([*kubectl, "patch", "secret", name, "--type=merge", f"--patch={json.dumps(owned)}"])
    leader = f"--selector=job-name={name},batch.kubernetes.io/job-completion-index=0"
    status = f"{shlex.join(kubectl)} get pods --selector=job-name={name}"
    follow = f"{shlex.join(kubectl)} logs --follow --tail=-1 {leader}"
    return name, f"Status: {status}\nFollow: {follow}\nCancel: {cancel}"
