groups:
  - name: courtesy
    rules:
      - alert: CourtesyDown
        expr: (count(up{job="courtesy"} == 1) or vector(0)) < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No gateway answers Prometheus."

      - alert: CourtesyHostPausedLong
        expr: max by (host) (courtesy_host_paused_seconds) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} has been closed for 30 minutes."

      - alert: CourtesyBreakerOpen
        expr: max by (host) (courtesy_host_breaker_open) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} keeps failing."

      - alert: CourtesyRefusalsRising
        expr: sum(rate(courtesy_refusals_total[5m])) - 2 * sum(rate(courtesy_refusals_total[1h])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Refusals come at over twice the last hour's rate."

      - alert: CourtesyStoreDown
        expr: courtesy_store_up < 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The store of {{ $labels.instance }} does not work."

      - alert: CourtesyAuditLogLosingLines
        expr: increase(courtesy_audit_lines_lost_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't write its audit log."

      - alert: CourtesyCaNearExpiry
        expr: (min(courtesy_ca_expiry_timestamp_seconds) - time()) / 86400 < 30
        labels: {severity: warning}
        annotations:
          summary: "The CA expires within 30 days."
