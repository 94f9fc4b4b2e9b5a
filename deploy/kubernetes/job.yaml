# A training job on the reducers of the Deployment "allsum".
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4  # plan: {workers}
  parallelism: 4  # plan: {workers}
  backoffLimit: 0
  template:
    metadata:
      labels: {allsum-client: "true"}
    spec:
      subdomain: train
      restartPolicy: Never
      nodeSelector: {}  # plan: {worker_selector}
      containers:
        - name: trainer
          image: REGISTRY/trainer:0.2.0
          command: [allsum, run, --]
          args:
            - torchrun
            - --nnodes=4  # plan: --nnodes={workers}
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --nproc-per-node=8  # plan: --nproc-per-node={ranks}
            - train.py
          env:
            - name: ALLSUM_SERVERS
              value: allsum
            - name: ALLSUM_TOKEN
              valueFrom:
                secretKeyRef: {name: allsum-token, key: token}
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['job-name']"}
            - name: JOB_UID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['controller-uid']"}
            # A job in another namespace, or an earlier one, may have the same name.
            - name: ALLSUM_JOB
              value: $(JOB_NAME)-$(JOB_UID)
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          resources:
            limits: {nvidia.com/gpu: 8}  # plan: {{nvidia.com/gpu: {gpus}}}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}
