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
            description: What is shared, among whom, and how.
            properties:
              resource:
                default: nvidia.com/gpu
                description: The resource that is shared. A worker takes as many units of it as its pod requests,
                  rounded up.
                maxLength: 317
                minLength: 1
                type: string
              deviceClass:
                maxLength: 253
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
                description: Devices of this DeviceClass, claimed through DRA, count as units too. For nvidia.com/gpu
                  the default is gpu.nvidia.com.
              capacity:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: How many units the pool has. The default is what the ready nodes that match nodeSelector
                  have, less what other pods hold.
              nodeSelector:
                additionalProperties:
                  type: string
                description: The labels of the pool's nodes. New workers get this selector too. The default is all
                  nodes.
                type: object
              namespaces:
                items:
                  description: A namespace that may use a pool.
                  properties:
                    name:
                      description: The name of the namespace.
                      maxLength: 63
                      pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                      type: string
                    maxPriority:
                      maximum: 1000000
                      minimum: 1
                      type: integer
                      description: The highest priority for this namespace's jobs. It replaces the pool's maxPriority.
                  required:
                  - name
                  type: object
                maxItems: 1000
                type: array
                description: The namespaces whose jobs may use the pool. The default is all namespaces.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
              maxPriority:
                maximum: 1000000
                minimum: 1
                type: integer
                description: The highest priority in the pool. A job that names a higher one gets this one.
              policy:
                default: efficient
                description: How the pool is shared. `efficient` puts each unit where it shortens completion most.
                  `fair` shares in proportion to priority. `priority` starts whole jobs in order, and resizes none.
                enum:
                - efficient
                - fair
                - priority
                type: string
              growSeconds:
                default: 10
                description: How long a new worker takes to begin training. The `efficient` policy counts it as
                  the cost of a resize.
                maximum: 86400
                minimum: 0
                type: integer
              typeLabel:
                default: nvidia.com/gpu.product
                description: The node label that names a GPU's type. If the pool's nodes have several types, the
                  `efficient` policy chooses each job's.
                maxLength: 317
                minLength: 1
                type: string
              typeSpeeds:
                additionalProperties:
                  maximum: 1000000.0
                  minimum: 1.0e-06
                  type: number
                description: The relative speed of each type of GPU, which is used until a job has measured its
                  own. The default is 1.
                type: object
              mixTypes:
                default: true
                description: Whether one job may have several types of GPU at once.
                type: boolean
            type: object
            default: {}
          status:
            description: How much of the pool is in use.
            properties:
              observedGeneration:
                description: The generation of the spec that this status reflects.
                type: integer
              capacity:
                description: The number of units that the pool has now.
                type: integer
              types:
                additionalProperties:
                  type: integer
                type: object
                description: The number of units of each type of GPU, if there are several types.
              granted:
                description: The number of units that are granted to jobs.
                type: integer
              used:
                description: The number of units that workers' pods hold, including pods that are starting or leaving.
                type: integer
              running:
                description: The number of jobs that are granted at least one worker.
                type: integer
              queued:
                description: The number of jobs that wait for a grant.
                type: integer
            type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: metadata.name is too long to label pods with. Shorten it to 63 characters or fewer.
