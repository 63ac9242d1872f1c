# The job mounts its script from a ConfigMap, so create that first:
#   kubectl create configmap fine-tuning --from-file=examples/fine-tuning/train.py
apiVersion: virtualflow.dev/v1alpha1
kind: VirtualFlowJob
metadata:
  name: fine-tuning
spec:
  replicas: 2
  virtualNodes: 4
  globalBatchSize: 64
  # To keep checkpoints and output files, name a ReadWriteMany claim:
  # checkpoint: {claimName: training}
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/virtualflow-fine-tuning:dev # Build this from the trainer image and requirements/examples.txt.
          command: [python, /script/train.py]
          volumeMounts:
            - {name: script, mountPath: /script}
      volumes:
        - name: script
          configMap: {name: fine-tuning}
