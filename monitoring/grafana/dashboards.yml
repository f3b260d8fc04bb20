apiVersion: 1
providers:
  - { name: Headrace, type: file, options: { path: /dashboards } }
