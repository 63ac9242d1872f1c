# kubectl create configmap lora --from-file=examples/lora/train.py
apiVersion: virtualflow.dev/v1alpha1
kind: VirtualFlowJob
metadata:
  name: lora
spec:
  replicas: 1
  virtualNodes: 4
  globalBatchSize: 16
  # checkpoint: {claimName: training}
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/virtualflow-fine-tuning:dev # The trainer image plus requirements/examples.txt.
          command: [python, /script/train.py]
          volumeMounts:
            - {name: script, mountPath: /script}
      volumes:
        - name: script
          configMap: {name: lora}
