apiVersion: 1
providers:
  - name: Courtesy
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
