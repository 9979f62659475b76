"""The Kubernetes manifests are valid and secure, and their jobs can resume."""

from importlib.metadata import files

import jsonschema
import kubernetes_validate
import pytest
import yaml

from tests.jobs.manifests import MANIFEST_DIRECTORY, read_manifest, read_pod_specs

KUBERNETES_VERSION = "1.34"


def validate_resource(resource):
    kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)


def forbid_unknown_fields(schema):
    """Return a JSON schema that rejects unknown fields, as the API server's strict field validation does."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: forbid_unknown_fields(child) for name, child in schema["properties"].items()}
        schema.setdefault("additionalProperties", schema.get("x-kubernetes-preserve-unknown-fields", False))
    if "items" in schema:
        schema["items"] = forbid_unknown_fields(schema["items"])
    return schema


@pytest.fixture(scope="module")
def validate_dask_job():
    [file] = [file for file in files("dask-kubernetes") if file.match("crds/daskjob.yaml")]
    crd = yaml.safe_load(file.read_text("utf-8"))["spec"]
    [version] = crd["versions"]
    schema = version["schema"]["openAPIV3Schema"]
    schema["properties"] |= {  # the API server checks these for every resource
        "apiVersion": {"const": f"{crd['group']}/{version['name']}"},
        "kind": {"const": crd["names"]["kind"]},
        "metadata": {"type": "object"},
    }
    return jsonschema.Draft7Validator(forbid_unknown_fields(schema)).validate


def read_misspelled_manifest(name, field):
    return yaml.safe_load((MANIFEST_DIRECTORY / f"{name}.yaml").read_text().replace(f"{field}:", f"{field}x:"))


@pytest.mark.parametrize(("name", "field"), [("job", "readOnlyRootFilesystem"), ("config", "data"), ("volume", "spec")])
def test_built_in_resources_match_the_kubernetes_schema(name, field):
    validate_resource(read_manifest(name))
    with pytest.raises(kubernetes_validate.ValidationError, match=f"{field}x"):
        validate_resource(read_misspelled_manifest(name, field))


@pytest.mark.parametrize("field", ["readOnlyRootFilesystem", "replicas", "targetPort"])
def test_dask_job_matches_the_operator_schema(field, validate_dask_job):
    validate_dask_job(read_manifest("daskjob"))
    with pytest.raises(jsonschema.ValidationError, match=f"{field}x"):
        validate_dask_job(read_misspelled_manifest("daskjob", field))


@pytest.mark.parametrize("role", read_pod_specs())
def test_every_pod_is_unprivileged_and_has_resource_limits(role):
    pod = read_pod_specs()[role]
    validate_resource({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": role}, "spec": pod})
    [container] = pod["containers"]
    security = pod["securityContext"]
    assert (security["runAsNonRoot"], security["fsGroupChangePolicy"]) == (True, "OnRootMismatch")
    assert f"USER {security['runAsUser']}:{security['runAsGroup']}" in (MANIFEST_DIRECTORY / "Dockerfile").read_text()
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert container["resources"]["requests"].keys() == container["resources"]["limits"].keys() == {"cpu", "memory"}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    scratch_paths = {mount["mountPath"] for mount in container["volumeMounts"] if "emptyDir" in volumes[mount["name"]]}
    [cache_directory] = [variable["value"] for variable in container["env"] if variable["name"] == "NUMBA_CACHE_DIR"]
    assert "/tmp" in scratch_paths
    assert cache_directory.startswith(tuple(scratch_paths))


@pytest.mark.parametrize("role", ["job", "runner", "worker"])
def test_outputs_and_checkpoints_are_on_the_persistent_volume(role):
    pod = read_pod_specs()[role]
    claim = {"claimName": read_manifest("volume")["metadata"]["name"]}
    [name] = [volume["name"] for volume in pod["volumes"] if volume.get("persistentVolumeClaim") == claim]
    [mount_path] = [mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"] if mount["name"] == name]
    job = yaml.safe_load(read_manifest("config")["data"]["job.yaml"])
    steps = [settings for step in job["steps"] for settings in step.values()]
    outputs = [step[key] for step in steps for key in ("store", "model", "output") if key in step]
    assert all(path.startswith(f"{mount_path}/") for path in (job["record"], job["where"]["work_dir"], *outputs))


def test_runner_can_reach_its_scheduler_and_both_jobs_retry():
    dask_job = read_manifest("daskjob")
    assert dask_job["spec"]["cluster"]["spec"]["scheduler"]["service"]["selector"] == {
        "dask.org/cluster-name": dask_job["metadata"]["name"],
        "dask.org/component": "scheduler",
    }
    assert read_pod_specs()["runner"]["containers"][0]["command"][-2:] == ["--scheduler", "$(DASK_SCHEDULER_ADDRESS)"]
    assert read_pod_specs()["runner"]["restartPolicy"] == "OnFailure"
    assert read_manifest("job")["spec"]["backoffLimit"] > 0
