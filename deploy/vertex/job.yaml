# This file does not load until it has a token. `allsum plan --emit vertex` prints it with one, and so does:
#   token=$(openssl rand -hex 32) && sed "s/[*]RANDOM_TOKEN/'$token'/" job.yaml > my-job.yaml

# Replace the words in capitals, and keep the file private, since it holds the token. See docs/vertex.md.
#   gcloud ai custom-jobs create --region=REGION --display-name=train --config=my-job.yaml
workerPoolSpecs:
  # Pool 0: the primary.
  - replicaCount: 1
    machineSpec: &gpus
      machineType: a2-highgpu-8g  # plan: {worker_type}
      acceleratorType: NVIDIA_TESLA_A100  # plan: {accelerator}
      acceleratorCount: 8  # plan: {gpus}
    containerSpec: &trainer
      imageUri: REGION-docker.pkg.dev/PROJECT/allsum/trainer:0.2.0
      env:
        - &token
          name: ALLSUM_TOKEN
          value: *RANDOM_TOKEN  # plan: "{token}"
      command: [allsum, run, --]
      args: [torchrun, --nproc-per-node=8, train.py]  # plan: [torchrun, --nproc-per-node={ranks}, train.py]
  # Pool 1: the other workers.
  - replicaCount: 7  # plan: {other_workers}
    machineSpec: *gpus
    containerSpec: *trainer
  # Pool 2: the reducers. They need no arguments.
  - replicaCount: 25  # plan: {reducers}
    machineSpec:
      machineType: n1-highcpu-16  # plan: {reducer_type}
    containerSpec:
      imageUri: REGION-docker.pkg.dev/PROJECT/allsum/allsum-server:0.2.0
      env: [*token]

# An account that can reach the job's bucket and nothing else.
serviceAccount: allsum-training@PROJECT.iam.gserviceaccount.com
# A network that is peered with Vertex AI. It takes the project's number, not its id.
network: projects/PROJECT_NUMBER/global/networks/NETWORK
scheduling:
  # For all pools: SPOT, or STANDARD for on-demand machines.
  strategy: SPOT  # plan: {strategy}
  # Leave this off: the job goes on while a reducer restarts.
  restartJobOnWorkerRestart: false
