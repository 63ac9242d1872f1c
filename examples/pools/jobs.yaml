# These two jobs share the pool in pool.yaml. They need a ReadWriteMany claim named `training`.
apiVersion: virtualflow.dev/v1alpha1
kind: VirtualFlowJob
metadata: {name: background}
spec:
  pool: gpus
  replicas: 4
  virtualNodes: 8
  globalBatchSize: 256
  checkpoint: {claimName: training}
  template:
    spec:
      securityContext: {fsGroup: 65532}
      containers:
        - name: trainer
          image: localhost/virtualflow-trainer:dev
          command: [python, /app/train.py]
          resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: virtualflow.dev/v1alpha1
kind: VirtualFlowJob
metadata: {name: urgent}
spec:
  pool: gpus
  priority: 10
  replicas: 4
  minReplicas: 2
  virtualNodes: 8
  globalBatchSize: 256
  checkpoint: {claimName: training}
  template:
    spec:
      securityContext: {fsGroup: 65532}
      containers:
        - name: trainer
          image: localhost/virtualflow-trainer:dev
          command: [python, /app/train.py]
          resources: {limits: {nvidia.com/gpu: 1}}
