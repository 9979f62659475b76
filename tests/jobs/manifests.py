"""Reading the Kubernetes manifests in pipelines/kubernetes."""

from pathlib import Path

import yaml

MANIFEST_DIRECTORY = Path(__file__).parents[2] / "pipelines/kubernetes"


def read_manifest(name):
    return yaml.safe_load((MANIFEST_DIRECTORY / f"{name}.yaml").read_text())


def read_pod_specs():
    """Return the spec of every pod, by its role."""
    dask_job = read_manifest("daskjob")["spec"]
    return {
        "job": read_manifest("job")["spec"]["template"]["spec"],
        "runner": dask_job["job"]["spec"],
        **{role: dask_job["cluster"]["spec"][role]["spec"] for role in ("worker", "scheduler")},
    }
