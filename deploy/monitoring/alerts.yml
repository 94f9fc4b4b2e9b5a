# Prometheus rules for a pool. They expect the reducers to be scraped under the job name "allsum".
groups:
  - name: allsum
    rules:
      - alert: AllsumReducerDown
        expr: up{job="allsum"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Reducer {{ $labels.instance }} does not answer; its jobs go on with the rest of the pool."

      - alert: AllsumJobStuck
        expr: max by (name) (allsum_job_stalled_seconds) > 120
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.name }} has waited {{ $value | humanizeDuration }} on one call; `allsum status` says for whom."

      # In one group, the rank costs a fifth of the time, and three times as much as all other ranks together.
      # Those that wait for it come late to their other groups, so it must also be the latest over all groups.
      - alert: AllsumStraggler
        expr: |
          max by (name, rank) (
            max by (name, group, rank) (rate(allsum_rank_wait_seconds_total[5m]))
              > on (name, group) group_left
            0.75 * sum by (name, group) (max by (name, group, rank) (rate(allsum_rank_wait_seconds_total[5m])))
          ) > 0.2
            and
          topk by (name) (1, sum by (name, rank) (max by (name, group, rank) (rate(allsum_rank_wait_seconds_total[5m]))))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.name }} spends {{ $value | humanizePercentage }} of its time waiting for rank {{ $labels.rank }}."

      # Loss scaling causes this on purpose, so it is only for information.
      - alert: AllsumNonFinite
        expr: |
          min by (name, rank) (
            allsum_rank_first_non_finite_call
              and
            allsum_rank_first_non_finite_time_seconds
              == on (name) group_left
            min by (name) (allsum_rank_first_non_finite_time_seconds)
          )
        labels: {severity: info}
        annotations:
          summary: 'Rank {{ $labels.rank }} of job {{ $labels.name }} was the first to send NaN or Inf, in call {{ printf "%.0f" $value }}.'

      - alert: AllsumPoolDegraded
        expr: max by (name) (allsum_job_reducers_out) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.name }} is running without {{ $value }} of its reducers."

      # Each new generation of a job takes its workers' own reducers in again, which is no trouble.
      - alert: AllsumFailoversRepeat
        expr: |
          increase(allsum_view_changes_total[15m]) > 6 * clamp_min(max_over_time(allsum_jobs[15m]), 1) + (
            sum without (name, group) (2 * increase(allsum_job_generation[15m]) * max_over_time(allsum_job_world_size[15m]))
              or 0 * allsum_jobs
          )
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.instance }} keep changing their reducers; a link or a reducer is unsteady."

      - alert: AllsumRefusals
        expr: increase(allsum_refusals_total[10m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "Reducer {{ $labels.instance }} is refusing connections; its log says whose and why."

      - alert: AllsumMemoryNearlyFull
        expr: allsum_memory_reserved_bytes / allsum_memory_limit_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Reducer {{ $labels.instance }} may soon refuse new jobs; raise its --memory."
