# Generated from the models by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: virtualflowjobs.virtualflow.dev
spec:
  group: virtualflow.dev
  scope: Namespaced
  names:
    kind: VirtualFlowJob
    plural: virtualflowjobs
    singular: virtualflowjob
    shortNames:
    - vfj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Workers
      type: integer
      jsonPath: .status.replicas
    - name: Step
      type: integer
      jsonPath: .status.step
    - name: Loss
      type: number
      jsonPath: .status.metrics.loss
    - name: Examples/s
      type: number
      jsonPath: .status.examplesPerSecond
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Engine
      type: string
      jsonPath: .status.engine
    - name: Devices
      type: string
      jsonPath: .status.devices
    - name: Pool
      type: string
      jsonPath: .spec.pool
      priority: 1
    - name: Granted
      type: integer
      jsonPath: .status.grant.workers
      priority: 1
    - name: Reason
      type: string
      jsonPath: .status.grant.reason
      priority: 1
    - name: Digest
      type: string
      jsonPath: .status.digest
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: An elastic training job. Resize it or kill its workers, and it ends with the same weights.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What to run, and on how many workers.
            properties:
              replicas:
                default: 1
                description: How many workers to run, from 1 to virtualNodes. You can change it at any time, and
                  the result stays the same. In a pool, it is the most that the job is granted.
                minimum: 1
                type: integer
              virtualNodes:
                description: How many slices each batch is cut into, which is also the most workers that the job
                  can use. It cannot be changed.
                maximum: 4096
                minimum: 1
                type: integer
              globalBatchSize:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: The number of examples in one step, over all workers. The default is the script's batch_size.
                  It cannot be changed.
              checkpoint:
                description: Where checkpoints and vf.output_dir() are stored. Without it, a job that loses every
                  worker starts over.
                properties:
                  claimName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The PersistentVolumeClaim that holds checkpoints and output. It must be ReadWriteMany
                      if the job spans nodes.
                  uri:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: An s3://, gs:// or az:// URL, or a path on one of the template's volumes, to use
                      in place of claimName. Credentials come from the template.
                  name:
                    maxLength: 253
                    pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
                    type: string
                    description: The name of the job's folder. Files go under <location>/<namespace>/<name>. The
                      default is the job's name.
                  everySeconds:
                    default: 300
                    description: The time between checkpoints. One is also written at the end, and at each resize
                      but a large model's grow.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  keep:
                    default: 3
                    description: How many checkpoints to keep. The newest two are always kept, and older ones thin
                      out with age.
                    maximum: 10000
                    minimum: 2
                    type: integer
                  resume:
                    default: IfSame
                    description: What to do with an earlier job's checkpoint under this name. IfSame resumes if
                      the script, its modules and arguments, model, optimizer, data size and the options of fit
                      match, and otherwise stops. Always resumes regardless. Never starts afresh.
                    enum:
                    - IfSame
                    - Always
                    - Never
                    type: string
                type: object
              keepResults:
                default: true
                description: Whether a job with no checkpoint location hands its last checkpoint and vf.output_dir()
                  to a small pod before it succeeds. That pod keeps them until the job is deleted. Otherwise they
                  are lost with the workers.
                type: boolean
              template:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                description: The pod template of the workers. The container named `trainer`, or the only one, runs
                  the script.
                properties:
                  spec:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: See `kubectl explain pod.spec`.
                    properties:
                      containers:
                        type: array
                        description: The containers of each worker.
                        maxItems: 64
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required:
                          - name
                          properties:
                            name:
                              type: string
                              maxLength: 63
                              description: '`trainer` for the one that runs the script.'
                      volumes:
                        type: array
                        description: The volumes of each worker.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
              workerGroups:
                items:
                  description: A kind of worker, such as one on spot nodes or on a certain type of GPU.
                  properties:
                    name:
                      description: The group's name, which shows in the status and in the label virtualflow.dev/worker-group.
                      maxLength: 63
                      pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                      type: string
                    minReplicas:
                      default: 0
                      description: The fewest workers that the group should have. Every group gets its minimum before
                        any gets more.
                      maximum: 4096
                      minimum: 0
                      type: integer
                    maxReplicas:
                      default: 4096
                      description: The most workers that the group gets.
                      maximum: 4096
                      minimum: 0
                      type: integer
                    nodeSelector:
                      additionalProperties:
                        type: string
                      description: Node labels that are added to the template's nodeSelector.
                      type: object
                    tolerations:
                      description: Tolerations that are added to those of the template.
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    resources:
                      type: object
                      description: Resources that replace those of the trainer container.
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - rule: self.minReplicas <= self.maxReplicas
                    messageExpression: '"minReplicas is %d, but maxReplicas is %d. Lower minReplicas or raise maxReplicas.".format([self.minReplicas,
                      self.maxReplicas])'
                    fieldPath: .minReplicas
                maxItems: 16
                type: array
                description: The kinds of worker, the most wanted first. Each group gets its minReplicas, and the
                  rest of replicas fills the groups in order.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
              scheduleTimeoutSeconds:
                default: 60
                description: A worker group whose pods find no node for this long is passed over, until one of them
                  does. An audit waits just as long for a node for a third worker.
                maximum: 2147483647
                minimum: 1
                type: integer
              suspend:
                default: false
                description: While this is true, the job is checkpointed and has no pods.
                type: boolean
              backoffLimit:
                default: 6
                description: How many times in a row the job survives crashes without progress, or running out of
                  memory. Workers that crash together count once. Evictions, lost or rebooted nodes and scale-downs
                  do not count.
                maximum: 2147483647
                minimum: 0
                type: integer
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: The job fails if it runs for longer than this since it was started or last resumed.
                  Time in which all its workers wait for Kueue, another scheduling gate or a pool does not count.
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: The job is deleted this long after it ends. Its checkpoints stay.
              silenceSeconds:
                default: 15
                description: A worker that shows no sign of life for this long is replaced.
                maximum: 2147483647
                minimum: 2
                type: integer
              stepDeadlineSeconds:
                default: 1800
                description: A worker that spends longer than this on its share of one step is replaced, and counts
                  as a crash.
                maximum: 2147483647
                minimum: 1
                type: integer
              progressDeadlineSeconds:
                default: 86400
                description: The job fails if its workers run for this long without a step or the end of a vf call.
                  Waiting for pods does not count. The condition NoProgress says where they are, after 300 s or
                  half of this.
                maximum: 2147483647
                minimum: 1
                type: integer
              encrypted:
                type: boolean
                description: Whether to avoid NCCL between pods, since it cannot be encrypted. VirtualFlow's own
                  connections always are. With true, pods never use NCCL, and with false they always may. If it
                  is unset and the chart sets no default, they use NCCL only once the job's NetworkPolicy is seen
                  to be enforced. It cannot be changed.
              audit:
                description: Makes the workers check each other. One that computes wrongly is dropped, and its work
                  is undone. It cannot be changed.
                properties:
                  everySteps:
                    default: 100
                    description: The number of steps between audits. In an audit, one virtual node of each worker
                      is computed again by another worker, and their states are compared. With 1, every node is
                      computed twice, which doubles the work.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  trustPassedAudits:
                    default: false
                    description: Whether to go back only to a wrong worker's last passed audit, and not to before
                      it joined, if it repeats its fault every time. That loses less work, but keeps wrong results
                      if the fault came and went before.
                    type: boolean
                type: object
              pool:
                maxLength: 63
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
                description: The VirtualFlowPool that decides how many workers the job gets. It cannot be changed.
              minReplicas:
                default: 1
                description: In a pool, the job gets at least this many workers, or waits. Kueue admits this many
                  together.
                maximum: 4096
                minimum: 1
                type: integer
              priority:
                default: 1
                description: The job's weight in its pool. Higher is more important.
                maximum: 1000000
                minimum: 1
                type: integer
            required:
            - virtualNodes
            - template
            type: object
            x-kubernetes-validations:
            - rule: self.replicas <= self.virtualNodes
              messageExpression: '"replicas is %d, but the job has %d virtual nodes and each worker needs one. Scale
                to %d or fewer.".format([self.replicas, self.virtualNodes, self.virtualNodes])'
              fieldPath: .replicas
            - rule: self.replicas >= 1
              message: replicas must be 1 or more. To free every pod, set suspend to true.
              fieldPath: .replicas
            - rule: '!has(self.globalBatchSize) || self.globalBatchSize >= self.virtualNodes'
              messageExpression: '"globalBatchSize is %d, but each of the %d virtual nodes needs an example. Raise
                globalBatchSize or lower virtualNodes.".format([self.globalBatchSize, self.virtualNodes])'
              fieldPath: .globalBatchSize
            - rule: '!has(self.checkpoint) || has(self.checkpoint.claimName) != has(self.checkpoint.uri)'
              message: checkpoint needs one location. Set either claimName or uri.
              fieldPath: .checkpoint
            - rule: has(self.template.spec) && has(self.template.spec.containers) && (size(self.template.spec.containers)
                == 1 || self.template.spec.containers.exists(c, c.name == 'trainer'))
              message: template.spec.containers has no trainer. Give it one container, or name the one that trains
                'trainer'.
              fieldPath: .template
            - rule: '!has(self.pool) || self.minReplicas <= self.replicas'
              messageExpression: '"minReplicas is %d, but replicas is %d. Lower minReplicas or raise replicas.".format([self.minReplicas,
                self.replicas])'
              fieldPath: .minReplicas
            - rule: '!has(self.workerGroups) || size(self.workerGroups) == 0 || self.replicas <= self.workerGroups.map(g,
                g.maxReplicas).sum()'
              messageExpression: '"replicas is %d, but the workerGroups allow %d together. Scale to that or fewer,
                or raise a maxReplicas.".format([self.replicas, self.workerGroups.map(g, g.maxReplicas).sum()])'
              fieldPath: .replicas
            - rule: 'self.?pool.hasValue() ? oldSelf.?pool.hasValue() && self.pool == oldSelf.pool : !oldSelf.?pool.hasValue()'
              message: pool cannot be changed, added or removed, because the job's pods are counted there. Restore
                it, or create a new job.
              fieldPath: .pool
            - rule: 'self.?virtualNodes.hasValue() ? oldSelf.?virtualNodes.hasValue() && self.virtualNodes == oldSelf.virtualNodes
                : !oldSelf.?virtualNodes.hasValue()'
              message: virtualNodes cannot be changed, added or removed, because the weights depend on it. Restore
                it, or create a new job.
              fieldPath: .virtualNodes
            - rule: 'self.?globalBatchSize.hasValue() ? oldSelf.?globalBatchSize.hasValue() && self.globalBatchSize
                == oldSelf.globalBatchSize : !oldSelf.?globalBatchSize.hasValue()'
              message: globalBatchSize cannot be changed, added or removed, because the weights depend on it. Restore
                it, or create a new job.
              fieldPath: .globalBatchSize
            - rule: 'self.?encrypted.hasValue() ? oldSelf.?encrypted.hasValue() && self.encrypted == oldSelf.encrypted
                : !oldSelf.?encrypted.hasValue()'
              message: encrypted cannot be changed, added or removed, because all workers must use one engine. Restore
                it, or create a new job.
              fieldPath: .encrypted
            - rule: 'self.?audit.hasValue() ? oldSelf.?audit.hasValue() && self.audit == oldSelf.audit : !oldSelf.?audit.hasValue()'
              message: audit cannot be changed, added or removed, because all workers must audit the same steps.
                Restore it, or create a new job.
              fieldPath: .audit
            - rule: 'self.?checkpoint.?claimName.hasValue() ? oldSelf.?checkpoint.?claimName.hasValue() && self.checkpoint.claimName
                == oldSelf.checkpoint.claimName : !oldSelf.?checkpoint.?claimName.hasValue()'
              message: checkpoint.claimName cannot be changed, added or removed, because all workers must use one
                folder. Restore it, or create a new job.
              fieldPath: .checkpoint.claimName
            - rule: 'self.?checkpoint.?uri.hasValue() ? oldSelf.?checkpoint.?uri.hasValue() && self.checkpoint.uri
                == oldSelf.checkpoint.uri : !oldSelf.?checkpoint.?uri.hasValue()'
              message: checkpoint.uri cannot be changed, added or removed, because all workers must use one folder.
                Restore it, or create a new job.
              fieldPath: .checkpoint.uri
            - rule: 'self.?checkpoint.?name.hasValue() ? oldSelf.?checkpoint.?name.hasValue() && self.checkpoint.name
                == oldSelf.checkpoint.name : !oldSelf.?checkpoint.?name.hasValue()'
              message: checkpoint.name cannot be changed, added or removed, because all workers must use one folder.
                Restore it, or create a new job.
              fieldPath: .checkpoint.name
          status:
            description: What the job is doing.
            properties:
              phase:
                description: 'The job''s state in one word: Pending, Running, Resizing, Suspended, Succeeded or
                  Failed.'
                enum:
                - Pending
                - Running
                - Resizing
                - Suspended
                - Succeeded
                - Failed
                type: string
              conditions:
                description: The job's conditions. Complete and Failed end a job, WorkersReady says what holds up
                  a worker, and the others are warnings.
                items:
                  description: One fact about a job, in the usual form of a Kubernetes condition.
                  properties:
                    type:
                      description: 'The name of the condition: Complete, Failed, Suspended, WorkersReady, or that
                        of a warning.'
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause, in words for a person.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                type: array
              observedGeneration:
                description: The generation of the spec that this status reflects.
                type: integer
              replicas:
                description: The number of workers now in the group. A finished job keeps its last count.
                type: integer
              selector:
                description: The label selector of the job's pods.
                type: string
              step:
                description: The number of steps taken, over all calls that train.
                type: integer
              totalSteps:
                type: integer
                description: The step at which the current call of `vf.fit` or `vf.epochs` will end, if known.
              metrics:
                additionalProperties:
                  type: number
                description: The latest training logs. Values that are not finite are left out.
                type: object
              examplesPerSecond:
                type: number
                description: The recent throughput of the whole job.
              secondsLeft:
                type: integer
                description: The estimated time until `totalSteps`, at the speed of recent training steps. Validation
                  is not counted.
              digest:
                type: string
                description: The SHA-256 of the weights and optimizer state when the last `vf.fit` or `vf.epochs`
                  ended. It is set when the job succeeds. What the script does to the model afterwards, such as
                  loading other weights, is not in it.
              workers:
                description: The members of the group.
                items:
                  description: What one worker is and does.
                  properties:
                    name:
                      description: The name of the worker's pod.
                      type: string
                    virtualNodes:
                      description: How many virtual nodes the worker runs.
                      type: integer
                    group:
                      type: string
                      description: The name of the worker's entry in `spec.workerGroups`.
                    devices:
                      type: string
                      description: 'What the worker computes on: CPU, or its GPUs, such as `2 x NVIDIA A100`.'
                    engine:
                      type: string
                      description: 'What carries the worker''s gradients: nccl, tcp or zeromq. A worker that trains
                        alone has no engine.'
                    speed:
                      type: number
                      description: How many virtual nodes the worker runs in a second, not counting the time that
                        it waits.
                    chief:
                      type: boolean
                      description: Whether this is the worker that writes checkpoints and files.
                    state:
                      type: string
                      description: What the worker is doing, if it is outside the group.
                    pid:
                      type: integer
                      description: The worker's process id, in a local job.
                  required: &id001
                  - name
                  type: object
                type: array
              devices:
                type: string
                description: The members' devices, in one line.
              engine:
                type: string
                description: What carries the members' gradients.
              otherWorkers:
                description: The workers that are starting, leaving or on standby.
                items:
                  description: What one worker is and does.
                  properties:
                    name:
                      description: The name of the worker's pod.
                      type: string
                    virtualNodes:
                      description: How many virtual nodes the worker runs.
                      type: integer
                    group:
                      type: string
                      description: The name of the worker's entry in `spec.workerGroups`.
                    devices:
                      type: string
                      description: 'What the worker computes on: CPU, or its GPUs, such as `2 x NVIDIA A100`.'
                    engine:
                      type: string
                      description: 'What carries the worker''s gradients: nccl, tcp or zeromq. A worker that trains
                        alone has no engine.'
                    speed:
                      type: number
                      description: How many virtual nodes the worker runs in a second, not counting the time that
                        it waits.
                    chief:
                      type: boolean
                      description: Whether this is the worker that writes checkpoints and files.
                    state:
                      type: string
                      description: What the worker is doing, if it is outside the group.
                    pid:
                      type: integer
                      description: The worker's process id, in a local job.
                  required: *id001
                  type: object
                type: array
              resizes:
                description: The latest 20 changes of the group, oldest first.
                items:
                  description: One change of a job's group.
                  properties:
                    step:
                      description: The first step of the new group.
                      type: integer
                    from:
                      description: The number of workers before the change.
                      type: integer
                    to:
                      description: The number of workers after the change.
                      type: integer
                    reason:
                      description: 'The cause: Scaled, WorkerLost, Preempted, Replaced, Regrouped, Standby, Recovered,
                        Moved, RolledBack, Suspended or Resumed. Scaled also covers one of the first workers that
                        starts late, and Preempted any worker whose pod is deleted.'
                      type: string
                    pauseSeconds:
                      description: How long training stood still.
                      type: number
                  required:
                  - step
                  - from
                  - to
                  - reason
                  - pauseSeconds
                  type: object
                type: array
              grant:
                description: The job's share of its pool.
                properties:
                  workers:
                    description: How many workers the pool lets the job have.
                    type: integer
                  types:
                    additionalProperties:
                      type: integer
                    type: object
                    description: How many of those workers are on each type of GPU, if the pool chooses types.
                  reason:
                    description: 'The cause: FullDemand, Shared, NoGain, Queued, Preempted, NeverFits, NotAllowed,
                      NoResource, NoPool or Suspended.'
                    type: string
                  message:
                    description: The cause, in words for a person.
                    type: string
                  since:
                    description: When the job last got its first worker or lost its last, or else when it was created.
                    format: date-time
                    type: string
                required:
                - workers
                - reason
                - since
                type: object
              timings:
                description: Where a step's time goes, for each of the latest group sizes. Only a job in a pool
                  has these.
                items:
                  description: Where the time of a training step goes, as a group of one size measured it.
                  properties:
                    workers:
                      description: The size of the group.
                      type: integer
                    nodeSeconds:
                      description: The time to run one virtual node.
                      type: number
                    exchangeSeconds:
                      description: The time to exchange gradients.
                      type: number
                    otherSeconds:
                      description: The time for the update and callbacks, which does not depend on the number of
                        workers.
                      type: number
                    time:
                      format: date-time
                      type: string
                      description: When it was measured.
                  required:
                  - workers
                  - nodeSeconds
                  - exchangeSeconds
                  - otherSeconds
                  type: object
                type: array
              nodeSeconds:
                additionalProperties:
                  type: number
                type: object
                description: The time of a virtual node on each type of GPU that the job has had. It is set only
                  if the job's pool chooses types.
              failures:
                description: The number of crashes since the job last made progress. Workers that crash together
                  count once. The job fails when this exceeds `backoffLimit`.
                type: integer
              lastFailure:
                type: string
                description: What became of the last worker that crashed.
              lastOutputs:
                items:
                  description: The last output of a worker whose pod is gone.
                  properties:
                    name:
                      description: The name of the worker's pod.
                      type: string
                    text:
                      description: The end of what its trainer printed.
                      type: string
                  required:
                  - name
                  - text
                  type: object
                type: array
                description: The last output of the latest 8 workers that crashed, or whose pod was removed when
                  the job ended. `virtualflow logs` prints it.
              wrongWorkers:
                items:
                  description: A worker that an audit has caught.
                  properties:
                    name:
                      description: The name of the worker's pod.
                      type: string
                    node:
                      type: string
                      description: The node on which the worker ran. The job's later pods keep off that node.
                    gpu:
                      type: string
                      description: The UUID of the GPU, as nvidia-smi gives it.
                    step:
                      description: The step at which the worker was caught.
                      type: integer
                  required:
                  - name
                  - step
                  type: object
                type: array
                description: The latest 64 workers that audits have caught.
              checkpointStep:
                type: integer
                description: The step of the newest checkpoint.
              checkpointTime:
                format: date-time
                type: string
                description: When the operator learnt of the newest checkpoint.
              startTime:
                format: date-time
                type: string
                description: When the job was started or last resumed. A job in a queue starts when its first worker
                  is admitted.
              completionTime:
                format: date-time
                type: string
                description: When the job succeeded or failed.
              history:
                description: A thinned history, which `virtualflow report` draws.
                properties:
                  version:
                    description: The format of `entries`.
                    type: integer
                  nextStep:
                    description: The step from which the next sample is taken.
                    type: integer
                  entries:
                    description: The entries as JSON lines, compressed with zlib and encoded in Base64.
                    type: string
                type: object
              membership:
                description: The newest membership.
                properties:
                  number:
                    description: The membership's number, which rises with each new group. Dismissing leaving workers
                      does not change it.
                    type: integer
                  members:
                    description: The workers that train, in the order in which they hold virtual nodes.
                    items:
                      description: A worker, and the address at which others reach it.
                      properties:
                        id:
                          description: The worker's number, never reused within a job.
                          type: integer
                        address:
                          description: An IP address, or a folder of Unix sockets.
                          type: string
                      required: &id002
                      - id
                      - address
                      type: object
                    type: array
                  chief:
                    type: integer
                    description: The member that writes checkpoints and files.
                  donors:
                    description: The workers that are leaving but still hold the training state.
                    items:
                      description: A worker, and the address at which others reach it.
                      properties:
                        id:
                          description: The worker's number, never reused within a job.
                          type: integer
                        address:
                          description: An IP address, or a folder of Unix sockets.
                          type: string
                      required: *id002
                      type: object
                    type: array
                  standbys:
                    description: The workers that would only slow the group, and wait outside it.
                    items:
                      description: A worker, and the address at which others reach it.
                      properties:
                        id:
                          description: The worker's number, never reused within a job.
                          type: integer
                        address:
                          description: An IP address, or a folder of Unix sockets.
                          type: string
                      required: *id002
                      type: object
                    type: array
                  interrupts:
                    description: Groups up to this number stop at once, instead of at a step boundary.
                    type: integer
                  ncclObstacle:
                    type: string
                    description: Why the group must not use NCCL, if it must not.
                type: object
              ledger:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                description: The operator's own records.
            type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: metadata.name is too long to label pods with. Shorten it to 63 characters or fewer.
        - rule: oldSelf.hasValue() || !self.spec.?checkpoint.?uri.hasValue() || self.spec.checkpoint.uri.contains('://')
            || self.spec.template.?spec.?volumes.hasValue()
          message: checkpoint.uri has no scheme, so it is a folder in the pod, and checkpoints would be lost with
            it. Use checkpoint.claimName, or a URL such as s3://bucket/path.
          fieldPath: .spec.checkpoint.uri
          optionalOldSelf: true
        - rule: '!self.spec.suspend || oldSelf.spec.suspend || has(self.spec.checkpoint) || !oldSelf.?status.?startTime.hasValue()'
          message: suspend would lose all progress, because the job has started and has no checkpoint location.
            Scale it to 1 instead, or create a new job with spec.checkpoint.
          fieldPath: .spec.suspend
