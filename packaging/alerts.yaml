# Prometheus alert rules for the metrics that `scratch check` writes to health.textfile.
groups:
  - name: slurm-scratch
    rules:
      - alert: ScratchNotReady
        expr: slurm_scratch_faults{severity="critical"} > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a critical scratch fault of kind {{ $labels.kind }}"
          description: "`scratch check` on the node gives the fault and its fix."
      - alert: ScratchDiskFailed
        expr: slurm_scratch_failed_disks > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost a scratch disk"
          description: "`scratch check` names the disk, and the jobs whose data went with it."
      - alert: ScratchResultsDropped
        expr: slurm_scratch_last_day_dropped > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has deleted results that were never saved"
          description: "`scratch report --since 1d` says whose."
      - alert: ScratchRescueFailing
        expr: slurm_scratch_failed_rescues > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds results that it cannot copy out"
          description: "`scratch status --fleet` says whose, why, and how long they are kept."
      - alert: ScratchWarning
        expr: slurm_scratch_faults{severity="warning"} > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a lasting scratch warning of kind {{ $labels.kind }}"
          description: "`scratch check` on the node gives the fault and its fix."
      - alert: ScratchLeftItsDisk
        expr: |
          slurm_scratch_backing{kind=~"ram|system"} == 1
          and ignoring (kind) max_over_time(slurm_scratch_backing{kind="disk"}[7d]) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} had a disk for scratch, and now uses {{ $labels.kind }} space"
          description: "`scratch devices` says why each disk is or is not used."
      - alert: ScratchCheckStale
        expr: time() - slurm_scratch_check_timestamp_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not run `scratch check` for an hour"
          description: "Its metrics are out of date. See HealthCheckProgram, or NHC."
