# Generated from the models by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: virtualflowpools.virtualflow.dev
spec:
  group: virtualflow.dev
  scope: Cluster
  names:
    kind: VirtualFlowPool
    plural: virtualflowpools
    singular: virtualflowpool
    shortNames:
    - vfp
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Policy
      type: string
      jsonPath: .spec.policy
    - name: Capacity
      type: integer
      jsonPath: .status.capacity
    - name: Granted
      type: integer
      jsonPath: .status.granted
    - name: Used
      type: integer
      jsonPath: .status.used
    - name: Running
      type: integer
      jsonPath: .status.running
    - name: Queued
      type: integer
      jsonPath: .status.queued
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Resource
      type: string
      jsonPath: .spec.resource
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: GPUs, or another resource, that VirtualFlowJobs share. A job joins with spec.pool.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            properties:
              resource:
                default: nvidia.com/gpu
                description: What is shared. A worker takes as many units of it as its pod requests, rounded up.
                maxLength: 317
                minLength: 1
                type: string
              deviceClass:
                maxLength: 253
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
                description: Devices of this DeviceClass, claimed through DRA, are units too. For nvidia.com/gpu
                  the default is gpu.nvidia.com.
              capacity:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: 'How many units there are. Without it: what the ready nodes under nodeSelector have,
                  less what other pods hold.'
              nodeSelector:
                additionalProperties:
                  type: string
                description: The labels of the pool's nodes. New workers get it too. The default is all nodes.
                type: object
              namespaces:
                items:
                  properties:
                    name:
                      description: The namespace.
                      maxLength: 63
                      pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                      type: string
                    maxPriority:
                      maximum: 1000000
                      minimum: 1
                      type: integer
                      description: Its highest priority, in place of the pool's.
                  required:
                  - name
                  type: object
                maxItems: 1000
                type: array
                description: The namespaces whose jobs may use the pool. Without it, all may.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
              maxPriority:
                maximum: 1000000
                minimum: 1
                type: integer
                description: A job that names a higher priority gets this one.
              policy:
                default: efficient
                description: efficient puts each unit where it shortens completion most. fair shares by priority.
                  priority resizes nobody.
                enum:
                - efficient
                - fair
                - priority
                type: string
              growSeconds:
                default: 10
                description: How long a new worker takes to begin training. efficient counts it as the cost of a
                  resize.
                maximum: 86400
                minimum: 0
                type: integer
              typeLabel:
                default: nvidia.com/gpu.product
                description: The node label that names a GPU's type. Where the pool's nodes have several, efficient
                  chooses each job's.
                maxLength: 317
                minLength: 1
                type: string
              typeSpeeds:
                additionalProperties:
                  maximum: 1000000.0
                  minimum: 1.0e-06
                  type: number
                description: How fast each type is against the others, until a job has measured that for itself.
                  The default is 1.
                type: object
              mixTypes:
                default: true
                description: Whether one job may have several types at once.
                type: boolean
            type: object
            description: What is shared, among whom, and how.
            default: {}
          status:
            properties:
              observedGeneration:
                description: The generation of the spec that this status answers.
                type: integer
              capacity:
                description: Units that the pool has now.
                type: integer
              types:
                additionalProperties:
                  type: integer
                type: object
                description: Those units by their type, if there are several.
              granted:
                description: Units granted to jobs.
                type: integer
              used:
                description: Units held by workers' pods, among them those that are starting or leaving.
                type: integer
              running:
                description: Jobs with a grant.
                type: integer
              queued:
                description: Jobs that wait for one.
                type: integer
            type: object
            description: How much of it is in use.
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: metadata.name is too long to label pods with. Shorten it to 63 characters or fewer.
