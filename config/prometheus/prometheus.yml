global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: courtesy
    # Every gateway of the stack answers to this name.
    dns_sd_configs:
      - {names: [gateway], type: A, port: 3129}
