# Prometheus alert rules. Name this file under rule_files, and call the job that scrapes rdmux "rdmux".
groups:
  - name: rdmux
    rules:
      - alert: RdmuxDown
        expr: up{job="rdmux"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape rdmux on {{ $labels.instance }}."
          description: The process has stopped, or a worker is stuck. See its log.
      - alert: RdmuxNoUpstream
        expr: max without (upstream) (rdmux_upstream_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "rdmux on {{ $labels.instance }} reaches no server."
          description: Run rdmux status for the last error, and rdmux doctor.
      - alert: RdmuxSlotsUnserved
        expr: rdmux_unserved_slots > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Part of the cluster behind {{ $labels.instance }} has no primary."
          description: rdmux status lists the slots.
      - alert: RdmuxFallenBack
        expr: rdmux_fallback == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "rdmux on {{ $labels.instance }} is not using its first upstream."
          description: Traffic may have left RDMA. Run rdmux doctor with that address.
      - alert: RdmuxPastValkeyBudget
        expr: rdmux_valkey_links_past_budget > 0 or increase(rdmux_valkey_refusals_total[10m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Valkey has no room for some RDMA links of {{ $labels.instance }}, which go by TCP or fail."
          description: Give Valkey LimitMEMLOCK=infinity, and rdmux --valkey-memlock unlimited. rdmux status has the details.
      - alert: RdmuxLosingLinks
        expr: increase(rdmux_links_lost_total[10m]) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "rdmux on {{ $labels.instance }} keeps losing links to the server."
          description: Clients with a command in flight are closed each time. The log gives the causes.
      - alert: RdmuxManyErrors
        expr: sum without (kind) (rate(rdmux_error_replies_total{kind!~"NOSCRIPT|BUSYGROUP|handshake"}[5m])) > 0.05 * rate(rdmux_requests_total[5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests through {{ $labels.instance }} fail."
          description: rdmux_error_replies_total has the kinds, and rdmux top the commands.
      - alert: RdmuxSlowReplies
        expr: histogram_quantile(0.99, rate(rdmux_request_duration_seconds_bucket{use="shared"}[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the replies through {{ $labels.instance }} take more than 100 ms."
          description: rdmux top shows the slow commands and the large replies.
      - alert: RdmuxBuffersFilling
        expr: rdmux_buffered_bytes > 0.5 * rdmux_buffered_limit_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "rdmux on {{ $labels.instance }} is slowing clients to keep within max-total-buffer."
          description: rdmux top names the clients that do not read their replies.
      - alert: RdmuxNearClientLimit
        expr: sum without (transport) (rdmux_clients) > 0.9 * rdmux_clients_limit
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "rdmux on {{ $labels.instance }} has over 90% of max-clients."
          description: Find the program that leaks connections, or raise the limit and reload.
      - alert: RdmuxNearLockedMemoryLimit
        expr: rdmux_pinned_bytes > 0.9 * rdmux_pinned_limit_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "rdmux on {{ $labels.instance }} has locked over 90% of the memory that it may."
          description: New RDMA links will fail. Raise LimitMEMLOCK, or use smaller rings.
      - alert: RdmuxReloadFailed
        expr: rdmux_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "rdmux on {{ $labels.instance }} refused its last reload."
          description: It runs with its old settings, and may not start again with the new ones. The log says why.
      - alert: RdmuxCertificateExpiring
        expr: rdmux_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A certificate of rdmux on {{ $labels.instance }} expires within 14 days."
          description: Renew it, and reload.
      - alert: RdmuxUpstreamCertificateExpiring
        expr: rdmux_upstream_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.upstream }} expires within 14 days."
          description: Renew it on the server. Once it has expired, rdmux can open no new link.
      - alert: RdmuxCannotConnect
        expr: increase(rdmux_connect_failures_total[6m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "rdmux on {{ $labels.instance }} keeps failing to connect to {{ $labels.upstream }}."
          description: Links that are open may still work. Run rdmux status for the last error.
      - alert: RdmuxPaused
        expr: rdmux_paused == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "rdmux on {{ $labels.instance }} has held every request for a minute."
          description: Finish the switch-over, and run rdmux resume.
