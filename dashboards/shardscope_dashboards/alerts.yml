# Written by `python -m shardscope_dashboards.generator`; change the generator, not this.
groups:
- name: shardscope
  rules:
  - record: rank:shardscope_sample:timestamp
    expr: max by (run, rank, host, world_size) (timestamp(shardscope_info))
  - record: rank:shardscope_sample:latest_timestamp1h
    expr: topk by (run, rank) (1, max_over_time(rank:shardscope_sample:timestamp[1h]))
  - record: rank:shardscope_live:info
    expr: 0 * (rank:shardscope_sample:latest_timestamp1h > time() - 2 * 60) + 1
  - record: run:shardscope_ranks:live
    expr: count by (run) (rank:shardscope_live:info)
  - record: rank:shardscope_gone:timestamp
    expr: rank:shardscope_sample:latest_timestamp1h unless on (run, rank) rank:shardscope_live:info and
      on (run, world_size) rank:shardscope_live:info
  - record: digit:shardscope_digit:value
    expr: label_replace(vector(0), "digit", "0", "", "") or label_replace(vector(1), "digit", "1", "",
      "") or label_replace(vector(2), "digit", "2", "", "") or label_replace(vector(3), "digit", "3",
      "", "") or label_replace(vector(4), "digit", "4", "", "") or label_replace(vector(5), "digit", "5",
      "", "") or label_replace(vector(6), "digit", "6", "", "") or label_replace(vector(7), "digit", "7",
      "", "") or label_replace(vector(8), "digit", "8", "", "") or label_replace(vector(9), "digit", "9",
      "", "")
  - record: run:shardscope_world_size:info
    expr: group by (run, world_size) (topk by (run) (1, rank:shardscope_sample:latest_timestamp1h))
  - record: run:shardscope_ranks:expected
    expr: ((run:shardscope_ranks:live > sum by (run) (label_replace(label_replace(run:shardscope_world_size:info,
      "digit", "$1", "world_size", ".*(.).{0}") * on (digit) group_left () digit:shardscope_digit:value
      * 1, "place", "0", "", "") or label_replace(label_replace(run:shardscope_world_size:info, "digit",
      "$1", "world_size", ".*(.).{1}") * on (digit) group_left () digit:shardscope_digit:value * 10, "place",
      "1", "", "") or label_replace(label_replace(run:shardscope_world_size:info, "digit", "$1", "world_size",
      ".*(.).{2}") * on (digit) group_left () digit:shardscope_digit:value * 100, "place", "2", "", "")
      or label_replace(label_replace(run:shardscope_world_size:info, "digit", "$1", "world_size", ".*(.).{3}")
      * on (digit) group_left () digit:shardscope_digit:value * 1000, "place", "3", "", "") or label_replace(label_replace(run:shardscope_world_size:info,
      "digit", "$1", "world_size", ".*(.).{4}") * on (digit) group_left () digit:shardscope_digit:value
      * 10000, "place", "4", "", "") or label_replace(label_replace(run:shardscope_world_size:info, "digit",
      "$1", "world_size", ".*(.).{5}") * on (digit) group_left () digit:shardscope_digit:value * 100000,
      "place", "5", "", ""))) or on (run) (sum by (run) (label_replace(label_replace(run:shardscope_world_size:info,
      "digit", "$1", "world_size", ".*(.).{0}") * on (digit) group_left () digit:shardscope_digit:value
      * 1, "place", "0", "", "") or label_replace(label_replace(run:shardscope_world_size:info, "digit",
      "$1", "world_size", ".*(.).{1}") * on (digit) group_left () digit:shardscope_digit:value * 10, "place",
      "1", "", "") or label_replace(label_replace(run:shardscope_world_size:info, "digit", "$1", "world_size",
      ".*(.).{2}") * on (digit) group_left () digit:shardscope_digit:value * 100, "place", "2", "", "")
      or label_replace(label_replace(run:shardscope_world_size:info, "digit", "$1", "world_size", ".*(.).{3}")
      * on (digit) group_left () digit:shardscope_digit:value * 1000, "place", "3", "", "") or label_replace(label_replace(run:shardscope_world_size:info,
      "digit", "$1", "world_size", ".*(.).{4}") * on (digit) group_left () digit:shardscope_digit:value
      * 10000, "place", "4", "", "") or label_replace(label_replace(run:shardscope_world_size:info, "digit",
      "$1", "world_size", ".*(.).{5}") * on (digit) group_left () digit:shardscope_digit:value * 100000,
      "place", "5", "", ""))))
  - record: run:shardscope_batch:timestamp
    expr: 0 * (sum by (run) (max by (run, rank, dataset) (rate(shardscope_batches_total[2m]))) > 0) +
      time()
  - record: rank:shardscope_restarts:count30m
    expr: ((max by (run, rank) (count by (run, rank) (group by (run, rank, attempt) (last_over_time(shardscope_info[30m])))
      or sum by (run, rank, job) (max by (run, rank, job, instance) (resets(shardscope_batches_total[30m]))
      + 1)) - 1 > 0) + on (run, rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
  - record: run:shardscope_restarts:count30m
    expr: max by (run) (rank:shardscope_restarts:count30m) or 0 * run:shardscope_ranks:expected
  - record: rank:shardscope_lost_by_cause:ratio
    expr: sum by (run, rank, cause) (max by (run, rank, dataset, cause) (rate(shardscope_trainer_lost_seconds_total[2m])))
      > 0
  - record: rank:shardscope_current_wait:seconds
    expr: max by (run, rank) (shardscope_trainer_current_wait_seconds > 0 and changes(shardscope_trainer_current_wait_seconds[3m])
      > 0)
  - record: run:shardscope_current_wait:seconds
    expr: max by (run) (rank:shardscope_current_wait:seconds) or 0 * run:shardscope_ranks:live
  - record: rank:shardscope_lost:ratio
    expr: ((0 * (rank:shardscope_current_wait:seconds > 0.5 * 60) + 1 unless on (run, rank) rank:shardscope_lost_by_cause:ratio{cause="other_rank"}
      > 0.2) or on (run, rank) (clamp_max(sum by (run, rank) (rank:shardscope_lost_by_cause:ratio{cause!="other_rank"}),
      1)) or on (run, rank) (sum by (run, rank) (0 * rank:shardscope_live:info))) * on (run, rank) group_left
      (host) rank:shardscope_live:info
  - record: run:shardscope_lost_by_cause:ratio
    expr: ((sum by (run, cause) (rank:shardscope_lost_by_cause:ratio{cause!="other_rank"} and on (run,
      rank) (topk by (run) (1, sum by (run, rank) (rank:shardscope_lost_by_cause:ratio{cause!="other_rank"}))
      unless on (run) topk by (run) (1, sum by (run, rank) (rank:shardscope_lost_by_cause:ratio{cause!="other_rank"}))
      * 0.9 <= on (run) sum by (run) (sum by (run, cause) (max by (run, rank, cause) (rate(shardscope_job_wait_seconds_total[2m])))))))
      or on (run) (sum by (run, cause) (max by (run, rank, cause) (rate(shardscope_job_wait_seconds_total[2m])))))
      or 0 * sum by (run, cause) (max by (run, rank, cause) (rate(shardscope_job_wait_seconds_total[2m])))
  - record: run:shardscope_lost:ratio
    expr: max by (run) (rank:shardscope_lost:ratio) == 1 or (clamp_max(sum by (run) (run:shardscope_lost_by_cause:ratio),
      1) and run:shardscope_ranks:live) or 0 * run:shardscope_ranks:live
  - record: run:shardscope_lost_gpus:count
    expr: sum by (run) (run:shardscope_lost_by_cause:ratio) * run:shardscope_ranks:expected or 0 * run:shardscope_ranks:live
  - record: run:shardscope_lost_basis:info
    expr: group by (run, basis) (((label_replace(run:shardscope_ranks:live and on (run) (last_over_time(shardscope_job_wait_seconds_total[2m])
      > 0 or run:shardscope_ranks:expected == 1) and on (run) last_over_time(shardscope_device_idle_seconds_total[2m])
      > 0, "basis", "GPU idle", "", "")) or on (run) (label_replace(run:shardscope_ranks:live and on (run)
      (last_over_time(shardscope_job_wait_seconds_total[2m]) > 0 or run:shardscope_ranks:expected == 1),
      "basis", "waiting", "", "")) or on (run) (label_replace(run:shardscope_ranks:live and on (run) last_over_time(shardscope_device_idle_seconds_total[2m])
      > 0, "basis", "GPU idle, at least", "", "")) or on (run) (label_replace(run:shardscope_ranks:live,
      "basis", "waiting, at least", "", ""))))
  - record: rank:shardscope_leak:bytes_per_second
    expr: ((sum by (run, rank) (max by (run, rank, dataset) (max_over_time(shardscope_worker_memory_growth_bytes_per_second[1m])
      or shardscope_worker_memory_growth_bytes_per_second)) > 0 and sum by (run, rank) (max by (run, rank,
      dataset) (rate(shardscope_batches_total[3m]))) > 0) + on (run, rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
  - record: rank:shardscope_memory_left:seconds
    expr: (0 * rank:shardscope_leak:bytes_per_second + on (run, rank) group_left () min by (run, rank)
      (shardscope_memory_available_bytes)) / on (run, host) group_left () sum by (run, host) (rank:shardscope_leak:bytes_per_second)
  - record: rank:shardscope_worker_deaths:count5m
    expr: ((round(sum by (run, rank) (max by (run, rank, dataset, reason) (increase(shardscope_worker_restarts_total[5m]))))
      > 0) + on (run, rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
  - record: run:shardscope_cause:info
    expr: group by (run, cause) (((topk by (run) (1, run:shardscope_lost_by_cause:ratio > 0) and on (run)
      run:shardscope_lost:ratio >= 0.03 unless run:shardscope_lost_by_cause:ratio{cause=~"slow_stage|bandwidth|startup|cpu|filter|receiving|device_decode|unknown|none|unknown"})
      or on (run) (label_replace(rank:shardscope_memory_left:seconds, "cause", "memory", "", "")) or on
      (run) (label_replace(rank:shardscope_worker_deaths:count5m, "cause", "worker_died", "", "")) or
      on (run) (label_replace(sum by (run) (max by (run, rank, dataset) (rate(shardscope_shared_memory_misses_total[2m])))
      > 0, "cause", "shared_memory", "", "")) or on (run) (topk by (run) (1, run:shardscope_lost_by_cause:ratio
      > 0) and on (run) run:shardscope_lost:ratio >= 0.03) or on (run) (label_replace(run:shardscope_lost:ratio
      >= 0.03, "cause", "unknown", "", "")) or on (run) (rank:shardscope_lost_by_cause:ratio{cause="other_rank"}
      and on (run) run:shardscope_current_wait:seconds > 0.5 * 60) or on (run) (label_replace(run:shardscope_lost:ratio,
      "cause", "none", "", "")))) and on (run) run:shardscope_lost:ratio
  - record: run:shardscope_culprit:info
    expr: group by (run, rank, host) (((bottomk by (run) (1, rank:shardscope_memory_left:seconds) and
      on (run) run:shardscope_cause:info{cause="memory"}) or on (run) (topk by (run) (1, rank:shardscope_worker_deaths:count5m)
      and on (run) run:shardscope_cause:info{cause="worker_died"}) or on (run) (topk by (run) (1, rank:shardscope_lost:ratio)
      and on (run) run:shardscope_lost:ratio >= 0.03 and on (run) (max by (run) (rank:shardscope_lost:ratio)
      >= 0.7 * run:shardscope_lost:ratio and (quantile by (run) (0.5, rank:shardscope_lost:ratio) <= 0.6
      * max by (run) (rank:shardscope_lost:ratio) or run:shardscope_ranks:expected == 1)))))
  - record: rank:shardscope_read_bytes:rate2m
    expr: sum by (run, rank) (max by (run, rank, dataset, source) (rate(shardscope_read_bytes_total[2m])))
  - record: rank:shardscope_trainer_step_seconds:mean2m
    expr: (sum by (run, rank) (max by (run, rank, dataset) (rate(shardscope_trainer_step_seconds_sum[2m]))))
      / ((sum by (run, rank) (max by (run, rank, dataset) (rate(shardscope_trainer_step_seconds_count[2m]))))
      > 0)
  - record: run:shardscope_gpu_utilization:ratio
    expr: avg by (run) (label_replace(rank:shardscope_live:info, "host", "$1", "host", "([^.]+).*") *
      on (host) group_left () ((avg by (host) (label_replace(DCGM_FI_DEV_GPU_UTIL{exported_pod!=""}, "host",
      "$1", "exported_pod", "([^.]+).*"))) or on (host) (avg by (host) (label_replace(DCGM_FI_DEV_GPU_UTIL{pod!=""},
      "host", "$1", "pod", "([^.]+).*"))) or on (host) (avg by (host) (label_replace(DCGM_FI_DEV_GPU_UTIL{Hostname!=""},
      "host", "$1", "Hostname", "([^.]+).*"))) or on (host) (avg by (host) (label_replace(DCGM_FI_DEV_GPU_UTIL{hostname!=""},
      "host", "$1", "hostname", "([^.]+).*"))))) / 100
  - alert: ShardscopeCredentialRefreshFailing
    expr: (((round(min by (run, rank) (shardscope_credential_expiry_timestamp_seconds) - time()) or 0
      * (max by (run, rank) (shardscope_credential_refresh_failing) == 1 and on (run, rank) rank:shardscope_live:info))
      and (max by (run, rank) (shardscope_credential_refresh_failing) == 1 and on (run, rank) rank:shardscope_live:info)
      and on (run, rank) (min_over_time(shardscope_credential_refresh_failing[3m]) == 1 and shardscope_credential_refresh_failing
      offset 3m == 1 and on (run, rank) (sum by (run, rank) (max by (run, rank, outcome) (increase(shardscope_credential_refreshes_total{outcome=~"unavailable|rejected"}[3m])))
      > 0 or sum by (run, rank) (max by (run, rank, dataset) (rate(shardscope_batches_total[2m]))) > 0)
      or round(min by (run, rank) (shardscope_credential_expiry_timestamp_seconds) - time()) < 5 * 60
      or rank:shardscope_lost_by_cause:ratio{cause="credentials"} > 0.2)) + on (run, rank) group_left
      (host) 0 * rank:shardscope_sample:latest_timestamp1h)
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: refreshing the storage keys is failing. {{ if gt $value 0.0 }}The
        keys expire in {{ humanizeDuration $value }}.{{ else }}No keys are left.{{ end }}'
      description: Attempts to get keys have failed for 3 minutes, or the latest one failed and the keys
        have under 5 minutes left, or training already waits for keys. The job reads on with the keys
        in hand until they expire, and then stops. The alert resolves on the first success.
      runbook: 'Open "Refreshes by outcome" on the Credentials dashboard: `unavailable` means the issuer
        is down or unreachable, `rejected` that it refuses this identity. If the keys will expire before
        you can mend that, save a checkpoint. Restore the issuer or the permission. The job retries by
        itself and needs no restart.'
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeCredentialRefreshFailing'
  - alert: ShardscopeCredentialsExpiring
    expr: (((round(min by (run, rank) (shardscope_credential_expiry_timestamp_seconds) - time()) < 5 *
      60) and (max by (run, rank) (shardscope_credential_refresh_failing) == 1 and on (run, rank) rank:shardscope_live:info)
      and (sum by (run, rank) (max by (run, rank, outcome) (increase(shardscope_credential_refreshes_total{outcome=~"unavailable|rejected"}[3m])))
      > 0)) + on (run, rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: no refresh of the storage keys has succeeded. {{ if gt $value
        0.0 }}The keys expire in {{ humanizeDuration $value }}.{{ else }}No keys are left.{{ end }}'
      description: The keys expire in under 5 minutes, or have expired, and attempts to replace them keep
        failing. Reads will block, and then raise `CredentialsError`.
      runbook: Open "Refreshes by outcome" on the Credentials dashboard, and restore the issuer (`unavailable`)
        or the permission (`rejected`) now. If that will take longer than the keys last, save a checkpoint
        with `loader.state_dict()`. To make later jobs wait longer for an issuer, set `Refresh(expired_seconds=...)`.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeCredentialsExpiring'
  - alert: ShardscopeNoProgress
    expr: ((rank:shardscope_current_wait:seconds > 2 * 60 unless on (run, rank) (rank:shardscope_lost_by_cause:ratio{cause="other_rank"}
      > 0.2 and on (run) max_over_time(rank:shardscope_lost:ratio[1m]) == 1)) + on (run, rank) group_left
      (host) 0 * rank:shardscope_sample:latest_timestamp1h)
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: the trainer is blocked on the loader and no batch arrives.{{
        range printf "topk(1, run:shardscope_cause:info{run=%q})" $labels.run | query }} The cause is
        {{ .Labels.cause }}.{{ end }}'
      description: The trainer has been waiting for one batch for over 2 minutes. Time spent in a step,
        an evaluation or a checkpoint does not count, nor does waiting for a rank that is itself blocked.
      runbook: Open "Mostly because of" on the Overview dashboard. The rank to look at is beside it. For
        `outage`, `throttled`, `slow_object` or `credentials`, the job goes on by itself if the trouble
        ends in time. The Storage and Credentials dashboards have the details. For `hang` or `slow_sample`,
        "Overdue batches" and the rank's log name the sample and the line of your code. For `other_rank`,
        look for the rank that is missing or is not waiting.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeNoProgress'
  - alert: ShardscopeStreamFailed
    expr: ((sum by (run, rank) (max by (run, rank, dataset, outcome) (increase(shardscope_streams_total{outcome="failed"}[5m])))
      > 0) + on (run, rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: a read failed for good.'
      description: 'A read ended in an error in the last 5 minutes: its retries ran out, or no retry could
        help. Unless the application catches the error, the job has died.'
      runbook: Open "Troubled streams" on the Storage dashboard, or the rank's log, for the object and
        the error. Run `shardscope doctor URL` for access and reachability, or `shardscope verify URL`
        for damage. Restart from the last checkpoint.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeStreamFailed'
  - alert: ShardscopeRankMissing
    expr: rank:shardscope_gone:timestamp and on (run) (run:shardscope_ranks:live < run:shardscope_ranks:expected
      and run:shardscope_ranks:live >= run:shardscope_ranks:expected / 2 and on (run) rank:shardscope_live:info{rank!="0"}
      unless run:shardscope_batch:timestamp) unless on (run, rank) (rank:shardscope_gone:timestamp + 4
      * 60 < on (run) group_left () max_over_time(run:shardscope_batch:timestamp[1h]))
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: this rank has gone, and the others take no more batches.'
      description: This rank stopped reporting 3 minutes ago or more, and the job stopped with it. At
        least half of the ranks are still there, probably waiting for it in a collective.
      runbook: Open "Missing ranks" on the Ranks dashboard. All ranks of one host point to that host,
        and a single rank to its process. Read the end of that rank's log, and the host's kernel log for
        an out-of-memory kill or a GPU fault. Stop the job, which is holding its GPUs idle, and restart
        it from the last checkpoint.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeRankMissing'
  - alert: ShardscopeCrashLoop
    expr: run:shardscope_restarts:count30m >= 3
    labels:
      severity: critical
    annotations:
      summary: Run {{ $labels.run }} has restarted {{ $value }} times in 30 minutes{{ range printf "topk(1,
        rank:shardscope_restarts:count30m{run=%q})" $labels.run | query }}; see rank {{ .Labels.rank }}{{
        with .Labels.host }} on {{ . }}{{ end }}{{ end }}.
      description: A rank has started again 3 times or more in 30 minutes, by the launcher's count of
        attempts or by its counters starting over. Short jobs that share a run name look the same.
      runbook: Open "Most restarts" on the Ranks dashboard. If only some ranks restart, suspect their
        hosts. Run `shardscope report` on the job's record, or read the launcher's log, for the error
        that ended each attempt. A resume meets the same sample again. If a sample is the cause, mend
        it, or set `on_error="skip"`.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeCrashLoop'
  - alert: ShardscopeMemoryRunningOut
    expr: rank:shardscope_memory_left:seconds < 3600
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: the workers'' memory keeps growing, and runs out in {{ humanizeDuration
        $value }}.'
      description: For 2 minutes the workers' memory has grown by more than their buffers explain, at
        a pace that uses up what the host or the cgroup has left in under 60 minutes.
      runbook: Open "Memory runs out in" on the Pipeline dashboard. If all ranks are there, the leak is
        in code that they share. Save a checkpoint. Look for a list, a dict or a cache that a transform
        or stage adds to with every sample.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeMemoryRunningOut'
  - alert: ShardscopeTrainingStarved
    expr: avg_over_time(run:shardscope_lost:ratio[5m]) > 0.25 and run:shardscope_ranks:live unless on
      (run) max_over_time(run:shardscope_current_wait:seconds[7m]) > 2 * 60
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: Run {{ $labels.run }} loses {{ humanizePercentage $value }} of its time for want of data{{
        range printf "topk(1, rank:shardscope_lost:ratio{run=%q})" $labels.run | query }}, most of all
        on rank {{ .Labels.rank }}{{ with .Labels.host }} on {{ . }}{{ end }}{{ end }}.{{ range printf
        "topk(1, run:shardscope_cause:info{run=%q})" $labels.run | query }} The cause is {{ .Labels.cause
        }}.{{ end }}
      description: 'For 10 minutes the job has lost over 25% of its time: at each step, the longest wait
        of any rank. On GPUs that is the time that they stood idle.'
      runbook: Open "Mostly because of" on the Overview dashboard. Suspect any host named beside it. "Lost
        time in detail" says what the job waits for, in which stage and dataset. `print(shardscope.diagnose())`
        in the job gives the evidence, and the settings to try.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeTrainingStarved'
  - alert: ShardscopeStragglerRank
    expr: avg_over_time(rank:shardscope_lost:ratio[5m]) - on (run) group_left () quantile by (run) (0.5,
      avg_over_time(rank:shardscope_lost:ratio[5m])) > 0.1 and on (run, rank) rank:shardscope_live:info
      unless on (run) max_over_time(run:shardscope_current_wait:seconds[7m]) > 2 * 60
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: this rank waits for data far more than the others, and holds
        them up.{{ range printf "topk(1, run:shardscope_cause:info{run=%q})" $labels.run | query }} The
        cause is {{ .Labels.cause }}.{{ end }}'
      description: For 15 minutes this rank's share of lost time has been over 10 points above the median
        rank's. In synchronous training every other rank waits for it.
      runbook: Open "Lost time in detail" on the Overview dashboard, and choose this rank. If the Ranks
        dashboard lists its neighbours too, check that host's network, disk and CPU load. Replace the
        host if it stays slow.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeStragglerRank'
  - alert: ShardscopeSteadyLoss
    expr: avg_over_time(run:shardscope_lost:ratio[5m]) > 0.05 and run:shardscope_ranks:live unless on
      (run) max_over_time(run:shardscope_current_wait:seconds[7m]) > 2 * 60 unless on (run) ALERTS{alertname=~"Shardscope(TrainingStarved|StragglerRank)",
      alertstate="firing"}
    for: 20m
    labels:
      severity: warning
    annotations:
      summary: Run {{ $labels.run }} loses {{ humanizePercentage $value }} of its time for want of data,
        steadily.{{ range printf "topk(1, run:shardscope_cause:info{run=%q})" $labels.run | query }} The
        cause is {{ .Labels.cause }}.{{ end }}
      description: For 20 minutes the job has lost over 5% of its time, though too little for TrainingStarved.
        Nothing is broken, but on a large job that is many GPUs.
      runbook: Open "Mostly because of" on the Overview dashboard. "GPU hours lost" says what mending
        it is worth. `print(shardscope.diagnose())` in the job gives the settings to try at its next start.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeSteadyLoss'
  - alert: ShardscopeRankNotReporting
    expr: ((rank:shardscope_gone:timestamp) or on (run) (run:shardscope_ranks:live)) and on (run) (run:shardscope_ranks:live
      < run:shardscope_ranks:expected and run:shardscope_ranks:live >= run:shardscope_ranks:expected /
      2 and run:shardscope_batch:timestamp)
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: the job trains on, but not all of its ranks report.'
      description: For 10 minutes the job has taken batches with fewer ranks reporting than its world
        size. No alert can see the trouble of those that are silent. A rank that has not reported for
        an hour has no name.
      runbook: Open "Missing ranks" on the Ranks dashboard. If the rank is running, check its target in
        Prometheus, and its log for a metrics port that was in use. If the ranks work independently, it
        has finished or died.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeRankNotReporting'
  - alert: ShardscopeWorkersDying
    expr: rank:shardscope_worker_deaths:count5m
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: loader workers are dying.'
      description: In the last 5 minutes a worker died and was replaced. No sample is lost, but each death
        costs a start-up, and a worker that keeps dying ends the job.
      runbook: Open "Workers restarted" on the Pipeline dashboard. `signal` is the out-of-memory killer
        or a crash in native code; `exit` is code that ended the process. "Worker deaths" and the rank's
        log have the signal, the memory and the sample. For SIGKILL, lower `shuffle_bytes`, the read-ahead
        or the workers. For the same sample each time, mend that sample.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeWorkersDying'
  - alert: ShardscopeRetryStorm
    expr: ((((sum by (run, rank) (max by (run, rank, dataset, reason) (rate(shardscope_retries_total{reason=~"reset|truncated|timeout|throttled|server_error|unreachable|auth|checksum"}[3m]))))
      / ((sum by (run, rank) (max by (run, rank, dataset, operation) (rate(shardscope_attempts_total[3m]))))
      > 0) > 0.2) and (sum by (run, rank) (max by (run, rank, dataset, reason) (increase(shardscope_retries_total{reason=~"reset|truncated|timeout|throttled|server_error|unreachable|auth|checksum"}[3m])))
      >= 10) unless on (run) max_over_time(run:shardscope_current_wait:seconds[7m]) > 2 * 60) + on (run,
      rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: many requests to the store are failing.'
      description: For 5 minutes over 20% of requests have failed and been retried, at least 10 in every
        3 minutes. No data is lost, but reads are slower.
      runbook: Open "Retries by reason" on the Storage dashboard. For `throttled`, lower the workers or
        the read-ahead, or spread the data over more prefixes. For `reset`, `truncated`, `timeout` or
        `unreachable`, check proxies, NAT gateways and the store's status. For `auth`, see the Credentials
        dashboard.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeRetryStorm'
  - alert: ShardscopeWatchdogStorm
    expr: ((((sum by (run, rank) (max by (run, rank, dataset, reason) (rate(shardscope_watchdog_reconnects_total[3m]))))
      / ((sum by (run, rank) (max by (run, rank, dataset, operation) (rate(shardscope_attempts_total[3m]))))
      > 0) > 0.1) and (sum by (run, rank) (max by (run, rank, dataset, reason) (increase(shardscope_watchdog_reconnects_total[3m])))
      >= 5) unless on (run) max_over_time(run:shardscope_current_wait:seconds[7m]) > 2 * 60) + on (run,
      rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: the watchdog keeps replacing connections.'
      description: For 5 minutes the watchdog has cut over 10% of requests short as slow or stalled, at
        least 5 in every 3 minutes.
      runbook: Open "Stream rate, distribution" on the Storage dashboard. Two bands mean that some paths
        to the store are bad, and reconnecting helps; one low band means that the link is full. If `Watchdog(min_mbps=...)`
        or `RETRYING_STREAM_WATCHDOG_MIN_MBPS` is above what one connection can reach, lower it.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeWatchdogStorm'
  - alert: ShardscopeSamplesSkipped
    expr: ((sum by (run, rank) (max by (run, rank, dataset, reason) (increase(shardscope_samples_skipped_total{reason=~"corrupt|transform"}[5m])))
      > 0) + on (run, rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: samples are being skipped.'
      description: In the last 5 minutes samples were left out because they were damaged or the transform
        raised. Samples dropped to keep ranks even do not count.
      runbook: Open "Samples skipped" on the Overview dashboard for the reason. The rank's log names them.
        For `corrupt`, run `shardscope verify URL` and write the damaged shards again. For `transform`,
        mend the transform or the samples.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeSamplesSkipped'
  - alert: ShardscopeCacheCorrupt
    expr: ((sum by (run, rank) (max by (run, rank, dataset, outcome) (increase(shardscope_cache_lookups_total{outcome="corrupt"}[5m])))
      > 0) + on (run, rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: the cache holds damaged entries.'
      description: In the last 5 minutes a cache entry failed its check. It was fetched again, so training
        saw no bad bytes.
      runbook: Open "Cache lookups" on the Storage dashboard. Once after a crash or a power cut is harmless.
        If it recurs, check the disk under `cache_dir`.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeCacheCorrupt'
  - alert: ShardscopeLeaseExpired
    expr: ((sum by (run, rank) (max by (run, rank, dataset, outcome) (increase(shardscope_leases_total{outcome="expired"}[5m])))
      > 0) + on (run, rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: a lease expired before it was read to the end.'
      description: In the last 5 minutes a pass over a lease ran out of time, so some of its samples were
        not read.
      runbook: 'Open "Ranks that wait most" on the Ranks dashboard, to see whether this rank lacked data.
        If it did not, the peer is too slow for its lease: give it a smaller one, or more time.'
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeLeaseExpired'
  - alert: ShardscopeObjectTransferFailed
    expr: ((sum by (run, rank) (max by (run, rank, direction, outcome) (increase(shardscope_object_trees_total{outcome="failed"}[5m])))
      > 0) + on (run, rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: pushing or pulling an object tree failed.'
      description: In the last 5 minutes `objects.push` or `objects.pull` raised an error.
      runbook: Open "Trees pushed and pulled" on the Storage dashboard to see which. The rank's log has
        the error. For a push, check write access and push again. For a pull that timed out, check that
        the peer's push finished.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeObjectTransferFailed'
  - alert: ShardscopeTelemetryDropped
    expr: ((sum by (run, rank) (max by (run, rank, signal) (increase(shardscope_telemetry_dropped_total[5m])))
      > 0) + on (run, rank) group_left (host) 0 * rank:shardscope_sample:latest_timestamp1h)
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }}{{ if $labels.rank }}, rank {{ $labels.rank }}{{ with $labels.host
        }} on {{ . }}{{ end }}{{ end }}: telemetry is being dropped.'
      description: For 10 minutes spans, metric exports or log lines have been lost to a full queue or
        a failing output. Training is not affected, but dashboards and traces have gaps.
      runbook: Open "Telemetry dropped" on the Overview dashboard to see which signal. Check that the
        collector at `OTEL_EXPORTER_OTLP_ENDPOINT` is up and keeps pace. Sample healthy spans with `OTEL_TRACES_SAMPLER=traceidratio`
        and `OTEL_TRACES_SAMPLER_ARG`; troubled ones are always kept.
      runbook_url: '{{$externalURL}}/alerts?search=ShardscopeTelemetryDropped'
- name: shardscope-totals
  rules:
  - record: run:shardscope_streams:rate2m
    expr: sum by (run, dataset, outcome) (max by (run, rank, dataset, outcome) (rate(shardscope_streams_total[2m])))
  - record: run:shardscope_read_bytes:rate2m
    expr: sum by (run, dataset, source) (max by (run, rank, dataset, source) (rate(shardscope_read_bytes_total[2m])))
  - record: run:shardscope_first_byte_seconds_bucket:rate2m
    expr: sum by (run, dataset, le) (label_replace(label_replace(sum by (run, dataset, le) (rate(shardscope_first_byte_seconds_bucket[2m])
      and on (run, rank, job, instance) topk by (run, rank) (1, rate(shardscope_first_byte_seconds_count[2m]))),
      "spelling", "$1", "le", "(.*)"), "le", "$1", "le", "(.*)[.]0"))
  - record: run:shardscope_stream_throughput_bytes_per_second_bucket:rate2m
    expr: sum by (run, dataset, le) (label_replace(label_replace(label_replace(label_replace(label_replace(label_replace(label_replace(label_replace(label_replace(label_replace(label_replace(sum
      by (run, dataset, le) (rate(shardscope_stream_throughput_bytes_per_second_bucket[2m]) and on (run,
      rank, job, instance) topk by (run, rank) (1, rate(shardscope_stream_throughput_bytes_per_second_count[2m]))),
      "spelling", "$1", "le", "(.*)"), "le", "$1", "le", "(.*)[.]0"), "le", "1000000", "le", "1e[+]06"),
      "le", "5000000", "le", "5e[+]06"), "le", "10000000", "le", "1e[+]07"), "le", "25000000", "le", "2.5e[+]07"),
      "le", "50000000", "le", "5e[+]07"), "le", "75000000", "le", "7.5e[+]07"), "le", "100000000", "le",
      "1e[+]08"), "le", "250000000", "le", "2.5e[+]08"), "le", "1000000000", "le", "1e[+]09"))
  - record: run:shardscope_request_seconds:rate2m
    expr: sum by (run, dataset, phase) (max by (run, rank, dataset, phase) (rate(shardscope_request_seconds_total[2m])))
  - record: run:shardscope_attempts:rate2m
    expr: sum by (run, dataset, operation) (max by (run, rank, dataset, operation) (rate(shardscope_attempts_total[2m])))
  - record: run:shardscope_operations:rate2m
    expr: sum by (run, dataset, operation, outcome) (max by (run, rank, dataset, operation, outcome) (rate(shardscope_operations_total[2m])))
  - record: run:shardscope_retries:rate2m
    expr: sum by (run, dataset, reason) (max by (run, rank, dataset, reason) (rate(shardscope_retries_total[2m])))
  - record: run:shardscope_watchdog_reconnects:rate2m
    expr: sum by (run, dataset, reason) (max by (run, rank, dataset, reason) (rate(shardscope_watchdog_reconnects_total[2m])))
  - record: run:shardscope_duplicated_ranges:rate2m
    expr: sum by (run, dataset, outcome) (max by (run, rank, dataset, outcome) (rate(shardscope_duplicated_ranges_total[2m])))
  - record: run:shardscope_credential_refreshes:rate2m
    expr: sum by (run, outcome) (max by (run, rank, outcome) (rate(shardscope_credential_refreshes_total[2m])))
  - record: run:shardscope_samples:rate2m
    expr: sum by (run, dataset) (max by (run, rank, dataset) (rate(shardscope_samples_total[2m])))
  - record: run:shardscope_batches:rate2m
    expr: sum by (run, dataset) (max by (run, rank, dataset) (rate(shardscope_batches_total[2m])))
  - record: run:shardscope_batch_bytes:rate2m
    expr: sum by (run, dataset, kind) (max by (run, rank, dataset, kind) (rate(shardscope_batch_bytes_total[2m])))
  - record: run:shardscope_samples_skipped:rate2m
    expr: sum by (run, dataset, reason) (max by (run, rank, dataset, reason) (rate(shardscope_samples_skipped_total[2m])))
  - record: run:shardscope_samples_repeated:rate2m
    expr: sum by (run, dataset, reason) (max by (run, rank, dataset, reason) (rate(shardscope_samples_repeated_total[2m])))
  - record: run:shardscope_samples_filtered:rate2m
    expr: sum by (run, dataset) (max by (run, rank, dataset) (rate(shardscope_samples_filtered_total[2m])))
  - record: run:shardscope_pipeline_seconds:rate2m
    expr: sum by (run, dataset, name) (max by (run, rank, dataset, name) (rate(shardscope_pipeline_seconds_total[2m])))
  - record: run:shardscope_pipeline_items:rate2m
    expr: sum by (run, dataset, name, direction) (max by (run, rank, dataset, name, direction) (rate(shardscope_pipeline_items_total[2m])))
  - record: run:shardscope_packed_tokens:rate2m
    expr: sum by (run, dataset, kind) (max by (run, rank, dataset, kind) (rate(shardscope_packed_tokens_total[2m])))
  - record: run:shardscope_documents_cut:rate2m
    expr: sum by (run, dataset) (max by (run, rank, dataset) (rate(shardscope_documents_cut_total[2m])))
  - record: run:shardscope_source_laps:rate2m
    expr: sum by (run, dataset) (max by (run, rank, dataset) (rate(shardscope_source_laps_total[2m])))
  - record: run:shardscope_batch_parts:rate2m
    expr: sum by (run, dataset, limit) (max by (run, rank, dataset, limit) (rate(shardscope_batch_parts_total[2m])))
  - record: run:shardscope_permuted_parts:rate2m
    expr: sum by (run, dataset, limit) (max by (run, rank, dataset, limit) (rate(shardscope_permuted_parts_total[2m])))
  - record: run:shardscope_worker_restarts:rate2m
    expr: sum by (run, dataset, reason) (max by (run, rank, dataset, reason) (rate(shardscope_worker_restarts_total[2m])))
  - record: run:shardscope_stage_seconds:rate2m
    expr: sum by (run, dataset, stage) (max by (run, rank, dataset, stage) (rate(shardscope_stage_seconds_total[2m])))
  - record: run:shardscope_work_seconds:rate2m
    expr: sum by (run, dataset, activity, name) (max by (run, rank, dataset, activity, name) (rate(shardscope_work_seconds_total[2m])))
  - record: run:shardscope_code_seconds:rate2m
    expr: sum by (run, dataset, activity, name, state) (max by (run, rank, dataset, activity, name, state)
      (rate(shardscope_code_seconds_total[2m])))
  - record: run:shardscope_trainer_wait_seconds_bucket:rate2m
    expr: sum by (run, dataset, le) (label_replace(label_replace(sum by (run, dataset, le) (rate(shardscope_trainer_wait_seconds_bucket[2m])
      and on (run, rank, job, instance) topk by (run, rank) (1, rate(shardscope_trainer_wait_seconds_count[2m]))),
      "spelling", "$1", "le", "(.*)"), "le", "$1", "le", "(.*)[.]0"))
  - record: run:shardscope_trainer_step_seconds_bucket:rate2m
    expr: sum by (run, dataset, le) (label_replace(label_replace(sum by (run, dataset, le) (rate(shardscope_trainer_step_seconds_bucket[2m])
      and on (run, rank, job, instance) topk by (run, rank) (1, rate(shardscope_trainer_step_seconds_count[2m]))),
      "spelling", "$1", "le", "(.*)"), "le", "$1", "le", "(.*)[.]0"))
  - record: run:shardscope_device_idle_seconds:rate2m
    expr: sum by (run, dataset) (max by (run, rank, dataset) (rate(shardscope_device_idle_seconds_total[2m])))
  - record: run:shardscope_trainer_wait_cause_seconds:rate2m
    expr: sum by (run, dataset, stage) (max by (run, rank, dataset, stage) (rate(shardscope_trainer_wait_cause_seconds_total[2m])))
  - record: run:shardscope_trainer_lost_seconds:rate2m
    expr: sum by (run, dataset, cause) (max by (run, rank, dataset, cause) (rate(shardscope_trainer_lost_seconds_total[2m])))
  - record: run:shardscope_trainer_lost_part_seconds:rate2m
    expr: sum by (run, dataset, cause, activity, name, source) (max by (run, rank, dataset, cause, activity,
      name, source) (rate(shardscope_trainer_lost_part_seconds_total[2m])))
  - record: run:shardscope_job_wait_seconds:rate2m
    expr: sum by (run, cause) (max by (run, rank, cause) (rate(shardscope_job_wait_seconds_total[2m])))
  - record: run:shardscope_worker_cpu_seconds:rate2m
    expr: sum by (run, dataset) (max by (run, rank, dataset) (rate(shardscope_worker_cpu_seconds_total[2m])))
  - record: run:shardscope_worker_run_queue_seconds:rate2m
    expr: sum by (run, dataset) (max by (run, rank, dataset) (rate(shardscope_worker_run_queue_seconds_total[2m])))
  - record: run:shardscope_shared_memory_misses:rate2m
    expr: sum by (run, dataset) (max by (run, rank, dataset) (rate(shardscope_shared_memory_misses_total[2m])))
  - record: run:shardscope_watched_wait_seconds:rate2m
    expr: sum by (run, dataset, state) (max by (run, rank, dataset, state) (rate(shardscope_watched_wait_seconds_total[2m])))
  - record: run:shardscope_cache_lookups:rate2m
    expr: sum by (run, dataset, outcome) (max by (run, rank, dataset, outcome) (rate(shardscope_cache_lookups_total[2m])))
  - record: run:shardscope_cache_evictions:rate2m
    expr: sum by (run) (max by (run, rank) (rate(shardscope_cache_evictions_total[2m])))
  - record: run:shardscope_leases:rate2m
    expr: sum by (run, dataset, outcome) (max by (run, rank, dataset, outcome) (rate(shardscope_leases_total[2m])))
  - record: run:shardscope_object_bytes:rate2m
    expr: sum by (run, transfer) (max by (run, rank, transfer) (rate(shardscope_object_bytes_total[2m])))
  - record: run:shardscope_object_trees:rate2m
    expr: sum by (run, direction, outcome) (max by (run, rank, direction, outcome) (rate(shardscope_object_trees_total[2m])))
  - record: run:shardscope_telemetry_dropped:rate2m
    expr: sum by (run, signal) (max by (run, rank, signal) (rate(shardscope_telemetry_dropped_total[2m])))
  - record: run:shardscope_workers:sum
    expr: sum by (run, dataset) (max by (run, rank, dataset) (shardscope_workers))
  - record: run:shardscope_cores:sum
    expr: sum by (run) (max by (run, rank) (shardscope_cores))
  - record: run:shardscope_batches_ready:sum
    expr: sum by (run, dataset) (max by (run, rank, dataset) (shardscope_batches_ready))
  - record: run:shardscope_source_laps_total:sum
    expr: sum by (run, dataset) (max by (run, rank, dataset) (shardscope_source_laps_total))
