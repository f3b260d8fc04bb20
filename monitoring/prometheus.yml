scrape_configs:
  - job_name: headrace
    scrape_interval: 5s
    static_configs:
      - targets: ["headrace:8002"]
