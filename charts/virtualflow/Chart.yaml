apiVersion: v2
name: virtualflow
description: Elastic Keras and PyTorch training that ends with the same weights, bit for bit, through resizes and lost workers
type: application
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.30.0-0"
keywords: [keras, tensorflow, pytorch, elastic, training, operator]
