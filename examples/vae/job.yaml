# The job mounts its script from a ConfigMap, so create that first:
#   kubectl create configmap vae --from-file=examples/vae/train.py
apiVersion: virtualflow.dev/v1alpha1
kind: VirtualFlowJob
metadata:
  name: vae
spec:
  replicas: 2
  virtualNodes: 4
  globalBatchSize: 128
  # To keep checkpoints and output files, name a ReadWriteMany claim:
  # checkpoint: {claimName: training}
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/virtualflow-trainer:dev
          command: [python, /script/train.py]
          volumeMounts:
            - {name: script, mountPath: /script}
      volumes:
        - name: script
          configMap: {name: vae}
