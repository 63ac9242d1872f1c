groups:
  - name: virtualflow
    rules:
      - alert: VirtualFlowOperatorDown
        expr: absent(virtualflow_leader == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No replica of the operator leads, or none can be scraped. Jobs train on, but nothing resizes them or replaces their workers.
      - alert: VirtualFlowReconcileErrors
        expr: rate(virtualflow_reconcile_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing. See its log, and jobs with the condition Stalled.
      - alert: VirtualFlowJobFailed
        # A failed job stays until it is deleted, so this looks for a rise.
        expr: |
          sum by (namespace) (virtualflow_jobs{phase="Failed"}) > (
            sum by (namespace) (min_over_time(virtualflow_jobs{phase="Failed"}[30m]))
          )
        labels: {severity: warning}
        annotations:
          summary: "A job in {{ $labels.namespace }} has failed. See `kubectl describe vfj`."
      - alert: VirtualFlowWrongWorker
        expr: virtualflow_job_wrong_worker_step
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} has computed wrongly on the node {{ $labels.worker_node }} {{ $labels.gpu }}. Cordon it."
      - alert: VirtualFlowJobStalled
        expr: changes(virtualflow_job_steps[30m]) == 0 and virtualflow_job_workers > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} has workers, but has taken no training step for 30 minutes."
      - alert: VirtualFlowJobShortOfWorkers
        expr: virtualflow_job_workers + virtualflow_job_standbys < virtualflow_job_wanted_workers
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} lacks workers. Its condition WorkersReady says why."
      - alert: VirtualFlowCheckpointOverdue
        expr: virtualflow_job_checkpoint_age_seconds > 3 * virtualflow_job_checkpoint_interval_seconds
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} has missed three checkpoints. Check its storage."
