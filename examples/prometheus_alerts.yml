# Alert rules for stepwatch's PrometheusSink. List this file under rule_files.
groups:
  - name: stepwatch
    rules:
      - alert: TrainingStalled
        expr: stepwatch_state{state="stalled"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} has stalled. The job log's STALL culprit line names the rank."
      # A killed job leaves its last file behind, still saying that it runs.
      - alert: TrainingSilent
        expr: >
          time() - stepwatch_update_timestamp_seconds > 300
          and ignoring (state) stepwatch_state{state=~"running|stalled"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} has not reported for 5 minutes. It was killed or is frozen."
