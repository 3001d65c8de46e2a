# promtool test rules alerts.test.yml
#
# In each test the trouble starts after a few minutes.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="rdmux",instance="a"}', values: 1 1 0x20}
    alert_rule_test:
      - {alertname: RdmuxDown, eval_time: 2m, exp_alerts: []}
      - alertname: RdmuxDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical, job: rdmux}
            exp_annotations:
              summary: Prometheus cannot scrape rdmux on a.
              description: The process has stopped, or a worker is stuck. See its log.
  - interval: 1m
    input_series:
      - {series: 'rdmux_upstream_up{instance="a",upstream="x"}', values: 0x22}
      - {series: 'rdmux_upstream_up{instance="a",upstream="y"}', values: 1 1 0x20}
    alert_rule_test:
      - {alertname: RdmuxNoUpstream, eval_time: 2m, exp_alerts: []}
      - alertname: RdmuxNoUpstream
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: rdmux on a reaches no server.
              description: Run rdmux status for the last error, and rdmux doctor.
  - interval: 1m
    input_series:
      - {series: 'rdmux_unserved_slots{instance="a"}', values: 0 0 5461x20}
    alert_rule_test:
      - {alertname: RdmuxSlotsUnserved, eval_time: 2m, exp_alerts: []}
      - alertname: RdmuxSlotsUnserved
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: Part of the cluster behind a has no primary.
              description: rdmux status lists the slots.
  - interval: 1m
    input_series:
      - {series: 'rdmux_fallback{instance="a"}', values: 0 0 1x20}
    alert_rule_test:
      - {alertname: RdmuxFallenBack, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxFallenBack
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: rdmux on a is not using its first upstream.
              description: Traffic may have left RDMA. Run rdmux doctor with that address.
  - interval: 1m
    input_series:
      - {series: 'rdmux_links_lost_total{instance="a"}', values: 0 0 0+2x20}
    alert_rule_test:
      - {alertname: RdmuxLosingLinks, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxLosingLinks
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: rdmux on a keeps losing links to the server.
              description: Clients with a command in flight are closed each time. The log gives the causes.
  - interval: 1m
    input_series:
      - {series: 'rdmux_error_replies_total{instance="a",kind="OOM"}', values: 0 0 0+100x20}
      - {series: 'rdmux_error_replies_total{instance="a",kind="NOSCRIPT"}', values: 0+500x22}
      - {series: 'rdmux_error_replies_total{instance="a",kind="handshake"}', values: 0+77x22}
      - {series: 'rdmux_requests_total{instance="a"}', values: 0+1000x22}
    alert_rule_test:
      - {alertname: RdmuxManyErrors, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxManyErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Over 5% of the requests through a fail.
              description: rdmux_error_replies_total has the kinds, and rdmux top the commands.
  - interval: 1m
    input_series:
      - {series: 'rdmux_request_duration_seconds_bucket{instance="a",use="shared",le="0.001024"}', values: 0+900x22}
      - {series: 'rdmux_request_duration_seconds_bucket{instance="a",use="shared",le="1.048576"}', values: 0 900 1800+1000x20}
      - {series: 'rdmux_request_duration_seconds_bucket{instance="a",use="shared",le="+Inf"}', values: 0 900 1800+1000x20}
    alert_rule_test:
      - {alertname: RdmuxSlowReplies, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxSlowReplies
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, use: shared}
            exp_annotations:
              summary: Over 1% of the replies through a take more than 100 ms.
              description: rdmux top shows the slow commands and the large replies.
  - interval: 1m
    input_series:
      - {series: 'rdmux_buffered_bytes{instance="a"}', values: 40 40 60x20}
      - {series: 'rdmux_buffered_limit_bytes{instance="a"}', values: 100x22}
    alert_rule_test:
      - {alertname: RdmuxBuffersFilling, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxBuffersFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: rdmux on a is slowing clients to keep within max-total-buffer.
              description: rdmux top names the clients that do not read their replies.
  - interval: 1m
    input_series:
      - {series: 'rdmux_clients{instance="a",transport="tcp"}', values: 50x22}
      - {series: 'rdmux_clients{instance="a",transport="unix"}', values: 0 0 45x20}
      - {series: 'rdmux_clients_limit{instance="a"}', values: 100x22}
    alert_rule_test:
      - {alertname: RdmuxNearClientLimit, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxNearClientLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: rdmux on a has over 90% of max-clients.
              description: Find the program that leaks connections, or raise the limit and reload.
  - interval: 1m
    input_series:
      - {series: 'rdmux_pinned_bytes{instance="a"}', values: 80 80 95x20}
      - {series: 'rdmux_pinned_limit_bytes{instance="a"}', values: 100x22}
    alert_rule_test:
      - {alertname: RdmuxNearLockedMemoryLimit, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxNearLockedMemoryLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: rdmux on a has locked over 90% of the memory that it may.
              description: New RDMA links will fail. Raise LimitMEMLOCK, or use smaller rings.
  - interval: 1m
    input_series:
      - {series: 'rdmux_reload_failed{instance="a"}', values: 0 0 1x20}
    alert_rule_test:
      - {alertname: RdmuxReloadFailed, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxReloadFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: rdmux on a refused its last reload.
              description: It runs with its old settings, and may not start again with the new ones. The log says why.
  - interval: 1m
    input_series:
      - {series: 'rdmux_certificate_expiry_timestamp_seconds{instance="a",flag="tls-cert"}', values: 1209900x22}
    alert_rule_test:
      - {alertname: RdmuxCertificateExpiring, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, flag: tls-cert}
            exp_annotations:
              summary: A certificate of rdmux on a expires within 14 days.
              description: Renew it, and reload.
  - interval: 1m
    input_series:
      - {series: 'rdmux_valkey_links_past_budget{instance="a"}', values: 0 0 3x20}
      - {series: 'rdmux_valkey_refusals_total{instance="b"}', values: 0 0 1+1x20}
    alert_rule_test:
      - {alertname: RdmuxPastValkeyBudget, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxPastValkeyBudget
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Valkey has no room for some RDMA links of a, which go by TCP or fail.
              description: Give Valkey LimitMEMLOCK=infinity, and rdmux --valkey-memlock unlimited. rdmux status has the details.
          - exp_labels: {instance: b, severity: warning}
            exp_annotations:
              summary: Valkey has no room for some RDMA links of b, which go by TCP or fail.
              description: Give Valkey LimitMEMLOCK=infinity, and rdmux --valkey-memlock unlimited. rdmux status has the details.
  - interval: 1m
    input_series:
      - {series: 'rdmux_upstream_certificate_expiry_timestamp_seconds{instance="a",upstream="x"}', values: 1209900x22}
    alert_rule_test:
      - {alertname: RdmuxUpstreamCertificateExpiring, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxUpstreamCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, upstream: x}
            exp_annotations:
              summary: The certificate of x expires within 14 days.
              description: Renew it on the server. Once it has expired, rdmux can open no new link.
  - interval: 1m
    input_series:
      - {series: 'rdmux_connect_failures_total{instance="a",upstream="x"}', values: 0 0 1x4 2x4 3x4 4x4}
      - {series: 'rdmux_connect_failures_total{instance="a",upstream="restarted"}', values: 0 0 30x20}
    alert_rule_test:
      - {alertname: RdmuxCannotConnect, eval_time: 6m, exp_alerts: []}
      - alertname: RdmuxCannotConnect
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, upstream: x}
            exp_annotations:
              summary: rdmux on a keeps failing to connect to x.
              description: Links that are open may still work. Run rdmux status for the last error.
  - interval: 1m
    input_series:
      - {series: 'rdmux_paused{instance="a"}', values: 0 0 1x20}
    alert_rule_test:
      - {alertname: RdmuxPaused, eval_time: 2m, exp_alerts: []}
      - alertname: RdmuxPaused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: rdmux on a has held every request for a minute.
              description: Finish the switch-over, and run rdmux resume.
