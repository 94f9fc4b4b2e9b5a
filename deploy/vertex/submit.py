#!/usr/bin/env python3
"""Submits a training job with a pool of allsum reducers to Vertex AI. docs/vertex.md is the guide.

It needs google-cloud-aiplatform. Example:

    submit.py --project P --region us-central1 --bucket gs://B --workers 8 --reducers 25 \\
        -- torchrun --nproc-per-node=8 train.py
"""

import argparse
import secrets
import sys
from collections.abc import Sequence

try:
    from google.cloud import aiplatform_v1 as vertex
except ImportError:
    sys.exit("submit.py needs Google's SDK: pip install google-cloud-aiplatform")

VERSION = "0.2.0"


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--project", required=True)
    add("--region", required=True)
    add("--name", default="allsum-training", help="the job's display name")
    add("--bucket", help="gs://... for AIP_MODEL_DIR and AIP_CHECKPOINT_DIR")
    add("--workers", type=int, required=True, help="machines with GPUs, the primary included")
    add("--worker-type", default="a2-highgpu-8g", help="(%(default)s)")
    add("--gpu", default="NVIDIA_TESLA_A100", help="(%(default)s)")
    add("--gpus", type=int, default=8, help="in each worker (%(default)s)")
    add("--reducers", type=int, required=True, help="0 leaves the pool out")
    add("--reducer-type", default="n1-highcpu-16", help="(%(default)s)")
    add("--trainer-image", help=f"(REGION-docker.pkg.dev/PROJECT/allsum/trainer:{VERSION})")
    add("--reducer-image", help=f"(REGION-docker.pkg.dev/PROJECT/allsum/allsum-server:{VERSION})")
    add("--service-account", help="(allsum-training@PROJECT.iam.gserviceaccount.com)")
    add("--network", help="projects/PROJECT_NUMBER/global/networks/NAME, peered with Vertex AI")
    add("--token-file", help="as the replicas see it, such as /gcs/BUCKET/token (a random token in the job)")
    add("--spot", action="store_true", help="use spot machines for all pools")
    add("--dry-run", action="store_true", help="print the job as JSON and submit nothing")
    add("command", nargs="+", help="the training command, after --")
    options = parser.parse_args(words)
    if options.workers < 1 or options.reducers < 0:
        parser.error("--workers must be at least 1, and --reducers at least 0")
    if options.gpu not in vertex.AcceleratorType.__members__:
        parser.error(f"--gpu must be one of {', '.join(vertex.AcceleratorType.__members__)}")
    return options


def describe_job(options: argparse.Namespace) -> vertex.CustomJob:
    images = f"{options.region}-docker.pkg.dev/{options.project}/allsum"
    if options.token_file:
        token = vertex.EnvVar(name="ALLSUM_TOKEN_FILE", value=options.token_file)
    else:
        token = vertex.EnvVar(name="ALLSUM_TOKEN", value=secrets.token_hex(32))

    def workers(count: int) -> vertex.WorkerPoolSpec:
        # A pool's position gives its role, so an unused one keeps its place.
        if count == 0:
            return vertex.WorkerPoolSpec()
        return vertex.WorkerPoolSpec(
            replica_count=count,
            machine_spec=vertex.MachineSpec(
                machine_type=options.worker_type, accelerator_type=options.gpu, accelerator_count=options.gpus
            ),
            container_spec=vertex.ContainerSpec(
                image_uri=options.trainer_image or f"{images}/trainer:{VERSION}",
                command=["allsum", "run", "--"],
                args=options.command,
                env=[token],
            ),
        )

    reducers = vertex.WorkerPoolSpec(
        replica_count=options.reducers,
        machine_spec=vertex.MachineSpec(machine_type=options.reducer_type),
        container_spec=vertex.ContainerSpec(
            image_uri=options.reducer_image or f"{images}/allsum-server:{VERSION}", env=[token]
        ),
    )
    spec = vertex.CustomJobSpec(
        worker_pool_specs=[
            workers(1),
            workers(options.workers - 1),
            *([reducers] if options.reducers else []),
        ],
        service_account=options.service_account
        or f"allsum-training@{options.project}.iam.gserviceaccount.com",
        network=options.network,
        scheduling=vertex.Scheduling(strategy="SPOT") if options.spot else None,
        base_output_directory=vertex.GcsDestination(output_uri_prefix=options.bucket)
        if options.bucket
        else None,
    )
    return vertex.CustomJob(display_name=options.name, job_spec=spec)


def main() -> None:
    options = parse()
    job = describe_job(options)
    if options.dry_run:
        print(vertex.CustomJob.to_json(job, use_integers_for_enums=False))
        return
    client = vertex.JobServiceClient(
        client_options={"api_endpoint": f"{options.region}-aiplatform.googleapis.com"}
    )
    parent = f"projects/{options.project}/locations/{options.region}"
    print(client.create_custom_job(parent=parent, custom_job=job).name)


if __name__ == "__main__":
    main()
