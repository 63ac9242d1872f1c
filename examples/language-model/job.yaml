# The job mounts its script from a ConfigMap, so create that first:
#   kubectl create configmap language-model --from-file=examples/language-model/train.py
apiVersion: virtualflow.dev/v1alpha1
kind: VirtualFlowJob
metadata:
  name: language-model
spec:
  replicas: 2
  virtualNodes: 4
  globalBatchSize: 32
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
          configMap: {name: language-model}
