image:
  repository: localhost/virtualflow-operator
  tag: dev
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One replica leads, and the others stand by.
replicas: 2

# The namespaces whose jobs are run. They must exist. Empty means all, which pools need.
namespaces: []

# What `virtualflow submit` takes where a user says nothing. Every user can read these, so put no credentials here.
jobDefaults:
  # The trainer images for TensorFlow and for PyTorch. A job with GPUs takes the one for GPUs, if that is set.
  image: ""
  gpuImage: ""
  torchImage: ""
  torchGpuImage: ""
  # A bucket's URL, or the name of a PersistentVolumeClaim that each namespace has.
  checkpoint: ""
  # The index from which pip installs a job's requirements.
  packageIndex: ""
  # A Secret whose keys become variables of every job in a namespace that has it, such as credentials for those two.
  envFrom: ""

networkPolicy:
  # Give each job a NetworkPolicy.
  enabled: true
  # Let it admit anyone to the ports that a job's template declares.
  openDeclaredPorts: false

# For jobs that leave spec.encrypted unset. With null, pods use NCCL, which cannot be encrypted, only once their
# NetworkPolicy is seen to be enforced. With false they always may, as suits a trusted fabric, and with true never.
encrypted: null

disruptionBudgets:
  # Give each job a PodDisruptionBudget, so that no drain takes the last copy of its state.
  enabled: true

# A Secret with 32 or more random bytes under `key`, from which jobs' secrets are derived. If empty, the chart makes one.
# Set it where the chart is rendered without a cluster (helm template, Argo CD), or each rendering makes a new key.
existingKeySecret: ""

# Let the built-in view, edit and admin roles cover jobs.
aggregateRoles: true

logLevel: info
# text or json.
logFormat: text

metrics:
  # Serve Prometheus metrics on port 9090. The three below need this.
  enabled: true
  # Serve them over HTTPS, and only to those whom RBAC allows to get /metrics.
  secure: true
  # A Secret with tls.crt, tls.key and ca.crt, for the name virtualflow-metrics.NAMESPACE.svc. If empty, the chart makes one.
  existingCertificateSecret: ""
  # These two need the Prometheus Operator's CRDs. `labels` are those by which your Prometheus selects them.
  serviceMonitor: {enabled: false, interval: 30s, labels: {}}
  rules: {enabled: false, labels: {}}
  # A ConfigMap with a dashboard, for Grafana's sidecar.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 2Gi}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
