# promtool test rules rules.test.yml
rule_files: [rules.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="courtesy"}', values: 1x10 0x10}
      - {series: 'courtesy_host_paused_seconds{host="long.test"}', values: 3600-60x60}
      - {series: 'courtesy_host_paused_seconds{host="brief.test"}', values: 600-60x10 0x50}
      - {series: 'courtesy_host_breaker_open{host="broken.test"}', values: 0x10 1x20}
      - {series: 'courtesy_refusals_total{reason="robots_disallowed"}', values: 0+60x70 4800+600x20}
      - {series: 'courtesy_store_up{instance="a"}', values: 1x10 0x10}
      - {series: 'courtesy_audit_lines_lost_total{instance="a"}', values: 0x10 1+1x10}
      - {series: 'courtesy_ca_expiry_timestamp_seconds', values: 2592600x30}
    alert_rule_test:
      - {alertname: CourtesyDown, eval_time: 10m}
      - alertname: CourtesyDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No gateway answers Prometheus."}
      - {alertname: CourtesyHostPausedLong, eval_time: 25m}
      - alertname: CourtesyHostPausedLong
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, host: long.test}
            exp_annotations: {summary: "long.test has been closed for 30 minutes."}
      - {alertname: CourtesyBreakerOpen, eval_time: 12m}
      - alertname: CourtesyBreakerOpen
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, host: broken.test}
            exp_annotations: {summary: "broken.test keeps failing."}
      - {alertname: CourtesyRefusalsRising, eval_time: 65m}
      - alertname: CourtesyRefusalsRising
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Refusals come at over twice the last hour's rate."}
      - {alertname: CourtesyStoreDown, eval_time: 10m}
      - alertname: CourtesyStoreDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The store of a does not work."}
      - {alertname: CourtesyAuditLogLosingLines, eval_time: 10m}
      - alertname: CourtesyAuditLogLosingLines
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a can't write its audit log."}
      - {alertname: CourtesyCaNearExpiry, eval_time: 5m}
      - alertname: CourtesyCaNearExpiry
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The CA expires within 30 days."}
