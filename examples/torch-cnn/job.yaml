apiVersion: virtualflow.dev/v1alpha1
kind: VirtualFlowJob
metadata:
  name: torch-cnn
spec:
  replicas: 1
  virtualNodes: 8
  globalBatchSize: 256
  # To keep checkpoints and the saved model, name a ReadWriteMany claim:
  # checkpoint: {claimName: training}
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/virtualflow-trainer-torch:dev
          command: [python, /app/train.py]
          # To train on a GPU, add this:
          # resources: {limits: {nvidia.com/gpu: 1}}
