# The job mounts its script from a ConfigMap, so create that first. Its pods must be able to reach huggingface.co.
#   kubectl create configmap torch-lora --from-file=examples/torch-lora/train.py
apiVersion: virtualflow.dev/v1alpha1
kind: VirtualFlowJob
metadata:
  name: torch-lora
spec:
  replicas: 1
  virtualNodes: 4
  globalBatchSize: 16
  # To keep checkpoints and the adapter, name a ReadWriteMany claim:
  # checkpoint: {claimName: training}
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/virtualflow-trainer-torch:dev
          command: [python, /script/train.py]
          env:
            - {name: HF_HOME, value: /tmp/huggingface}
          volumeMounts:
            - {name: script, mountPath: /script}
          # To train on a GPU, add this:
          # resources: {limits: {nvidia.com/gpu: 1}}
      volumes:
        - name: script
          configMap: {name: torch-lora}
