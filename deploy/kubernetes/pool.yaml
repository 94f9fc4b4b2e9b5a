# A pool of reducers. docs/operations.md is the guide.
#   kubectl create secret generic allsum-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f pool.yaml
# Workers carry the label allsum-client: "true" and set ALLSUM_SERVERS=allsum.
# Running jobs follow `kubectl scale deployment allsum`, and outlast pods on spot nodes.
apiVersion: v1
kind: Service
metadata:
  name: allsum
  labels: {app.kubernetes.io/name: allsum}
spec:
  # The name must stand for every pod's own address; nothing may balance between them.
  clusterIP: None
  selector: {app.kubernetes.io/name: allsum}
  ports:
    - {name: allsum, port: 29600}
    - {name: metrics, port: 29601}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: allsum
  labels: {app.kubernetes.io/name: allsum}
spec:
  replicas: 4  # plan: {reducers}
  # Each pod needs a node of its own, so an update takes one away before it adds one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # Jobs take each new reducer in before the next old one goes.
  minReadySeconds: 30
  selector:
    matchLabels: {app.kubernetes.io/name: allsum}
  template:
    metadata:
      labels: {app.kubernetes.io/name: allsum}
    spec:
      automountServiceAccountToken: false
      nodeSelector: {}  # plan: {reducer_selector}
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      affinity:
        # A reducer is worth its node's network link, so two on one node add nothing.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: allsum}
      containers:
        - name: allsum-server
          image: REGISTRY/allsum-server:0.2.0
          # In an IPv6 cluster, write [::] for 0.0.0.0.
          args:
            - --listen=0.0.0.0:29600
            - --metrics=0.0.0.0:29601
            - --token-file=/etc/allsum/token
            - --log-format=json
          ports:
            - {name: allsum, containerPort: 29600}
            - {name: metrics, containerPort: 29601}
          # The reducer takes its threads and its memory budget from these limits.
          resources:
            requests: {cpu: "14", memory: 8Gi}  # plan: {{cpu: "{cpus}", memory: {memory_gib}Gi}}
            limits: {cpu: "14", memory: 8Gi}  # plan: {{cpu: "{cpus}", memory: {memory_gib}Gi}}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/allsum, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: allsum-token, defaultMode: 288} # 0440
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: allsum
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: allsum}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: allsum
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: allsum}
  # A reducer dials nobody, so it gets no egress rule.
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {allsum-client: "true"}
      ports:
        - {port: 29600}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 29601}
